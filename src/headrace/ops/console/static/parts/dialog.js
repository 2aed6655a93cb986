// Forms live in dialogs, outside the part of the page that is redrawn.

import { h, show } from "../dom.js";
import { notice } from "./blocks.js";

export function openDialog(title, ...content) {
  const close = h("button.quiet", { onclick: () => dialog.close() }, "Close");
  const dialog = h("dialog", { "aria-label": title }, h("header", h("h2", title), close), h("div.body", content));
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const field = (title, hint, control) => h("label.field", h("span", title), control, hint && h("small", hint));

// `act` gets the form's values. While it works the form cannot be sent again; its error is shown below.
export function form(act, ...content) {
  const fault = h("div", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy === "true") return;
    element.ariaBusy = "true";
    show(fault, []);
    try {
      await act(Object.fromEntries(new FormData(element)));
    } catch (error) {
      show(fault, notice("bad", "That did not work", error.message));
    }
    element.ariaBusy = "false";
  };
  const element = h("form", { onsubmit }, content, fault);
  return element;
}
