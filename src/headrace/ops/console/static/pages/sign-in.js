import { keepToken, refresh } from "../api.js";
import { h } from "../dom.js";
import { code, notice } from "../parts/blocks.js";
import { field, form } from "../parts/dialog.js";

export function signIn(refused) {
  const act = ({ token }) => {
    keepToken(token.trim().split("#token=").at(-1));
    refresh();
  };
  return h("section.card.gate", { "data-key": `sign-in ${refused}` },
    h("h1", "Sign in"),
    h("p.muted", "Run ", code("headrace console"), " in the workspace, and open the link that it prints."),
    refused && notice("warn", "That token is not valid", "A worker makes new ones each time it starts."),
    form(act,
      field("Or paste the link or its token", null, h("input", { name: "token", type: "password", required: true, autocomplete: "off" })),
      h("button.primary", "Sign in")));
}
