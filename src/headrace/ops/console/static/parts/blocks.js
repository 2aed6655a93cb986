// The pieces that pages are made of.

import { session } from "../api.js";
import { h } from "../dom.js";
import { ago, moment, spaced } from "../format.js";

const TONES = {
  good: "ok met finished done passed succeeded approved low verified",
  warn: "degraded waiting unattended inconclusive pending_approval high warning",
  bad: "stale breached failed overdue withdrawn",
  info: "paused executing running begun",
};

export const toneOf = (state) =>
  Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(state.toLowerCase())) ?? "plain";

export const badge = (state, text = spaced(state)) => h(`span.badge.${toneOf(state)}`, text);
export const tag = (text) => h("span.tag", text);
export const code = (text) => h("code", text);
export const muted = (...text) => h("span.muted", text);
export const when = (time) => h("time", { datetime: time, title: moment(time) }, ago(time));
export const empty = (title, ...lines) => h("div.empty", h("h3", title), lines.map((line) => h("p", line)));

export const heading = (title, about, ...actions) =>
  h("div.heading", { "data-key": "heading" },
    h("div", h("h1", title), about && h("p.muted", about)),
    h("div.actions", actions));

export const card = (title, body, aside) =>
  h("section.card", { "data-key": title, "aria-label": title }, h("header", h("h2", title), aside), body);

export const notice = (tone, title, text, action, key) =>
  h(`div.notice.${tone}`, { "data-key": key }, h("div", h("strong", title), text && h("p", text)), action);

const urgency = (one) => ["bad", "warn", "info", "plain"].findIndex((tone) => one.classList.contains(tone));

// The worst first.
export const notices = (...all) =>
  h("div.notices", { "data-key": "notices" }, all.flat(Infinity).filter(Boolean).sort((a, b) => urgency(a) - urgency(b)));

export const facts = (pairs, kind = "facts") =>
  h(`dl.${kind}`, pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));

// A title that starts with # is that of a column of numbers. On a narrow screen each row is a block.
export function table(titles, rows, keyOf = () => null) {
  const kinds = titles.map((title) => (title.startsWith("#") ? "number" : ""));
  const names = titles.map((title) => title.replace("#", ""));
  const cell = (value, at) => h(`td.${kinds[at]}`, { "data-title": names[at] }, h("div", [value]));
  return h("table",
    h("thead", h("tr", names.map((name, at) => h(`th.${kinds[at]}`, { scope: "col" }, name)))),
    h("tbody", rows.map((row, at) => h("tr", { "data-key": keyOf(at) }, row.map(cell)))));
}

function command(words) {
  const text = `headrace ${words}${session.env === "local" ? "" : ` --env ${session.env}`}`;
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(target.previousSibling);
    await navigator.clipboard?.writeText(text).then(() => (target.textContent = "Copied"), () => {});
  };
  return h("div.command", code(text), h("button.quiet", { type: "button", onclick: copy }, "Copy"));
}

export const signing = (words) => command(`${words} --key ~/.ssh/id_ed25519`);

export function streamPicker(page, names, chosen) {
  const onchange = ({ target }) => (location.hash = `#/${page}/${target.value}`);
  const options = names.map((name) => h("option", { selected: name === chosen }, name));
  return names.length > 1 && h("select", { "aria-label": "Stream", onchange }, options);
}
