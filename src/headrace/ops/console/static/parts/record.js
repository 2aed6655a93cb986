// One quarantined record, with the fields that failed marked.

import { get } from "../api.js";
import { h, show } from "../dom.js";
import { count, moment } from "../format.js";
import { code, facts, muted, notice } from "./blocks.js";
import { openDialog } from "./dialog.js";

const MOST_BROWSED = 1000;

// The buttons stay where they are, and stay focusable at either end, so that Enter pages through the group.
export function openRecord(name, select, total) {
  const pager = h("div.actions"), body = h("div.stack", h("p.loading", { role: "status" }, "Finding the oldest record…"));
  let shown;
  const turn = async (skip) => {
    const button = (title, to) => {
      const within = to >= 0 && to < Math.min(total, MOST_BROWSED);
      return h("button.small", { "aria-disabled": String(!within), onclick: () => within && turn(to) }, title);
    };
    shown = skip;
    show(pager, [button("Older", skip - 1), button("Newer", skip + 1), h("span.muted", { role: "status" }, `${count(skip + 1)} of ${count(total)}, by arrival`)]);
    const content = await get(`streams/${name}/record`, { ...select, skip }).then(record, (error) => notice("bad", "No record to show", error.message));
    if (shown === skip) show(body, content);
  };
  openDialog(`Records that broke ${select.rule}`, pager, body);
  turn(0);
}

function record({ value, before, original, violations, payload, note, headers, ...about }) {
  const lines = value ? [...flattened(value, "", "")] : [];
  const unplaced = violations.filter((one) => !lines.some((line) => concerns(one, line)));
  return [
    unplaced.map((one) => notice("bad", `${one.rule} ${one.field}`, one.message)),
    note && notice("warn", "Only a reference is left", note),
    value ? fields(lines, violations) : h("p", "It does not decode: ", code(payload ?? "no value")),
    before && h("details", h("summary", "The row before this change"), fields([...flattened(before, "", "")], [])),
    original && h("details", h("summary", "Before it was repaired, which is where the next replay starts"), fields([...flattened(original, "", "")], [])),
    facts([
      ["Arrived", moment(about.arrived)],
      ["Contract", about.contract],
      about.type != null && ["Type", code(about.type)],
      about.kind && ["Change", about.kind],
      about.state && ["State", about.state],
      ["Replays", String(about.attempts)],
      ["Source", code(about.source)],
      ["Key", about.key == null ? muted("none") : code(about.key)],
      ["Id", code(about.id)],
    ]),
    h("details", h("summary", "Headers"), fields([...flattened(headers, "", "")], [])),
    h("p.muted", "Personal values are masked by the server. Only the command line can reveal them."),
  ];
}

// `shown` has the place of an array's item, as in items[2].sku; `path` is the contract's: items[].sku.
export function* flattened(value, shown, path) {
  const inner = value && typeof value === "object" ? Object.entries(value) : [];
  if (!inner.length && shown) yield { shown, path, value };
  for (const [key, one] of inner) {
    const dot = shown ? "." : "";
    if (Array.isArray(value)) yield* flattened(one, `${shown}[${key}]`, `${path}[]`);
    else yield* flattened(one, shown + dot + key, path + dot + key);
  }
}

function concerns({ field }, { shown, path }) {
  const wanted = field.replaceAll("{}", "[].value").replaceAll("{key}", "[].key");
  return field !== "" && [shown, path].some((own) => own === wanted || own.startsWith(`${wanted}.`) || own.startsWith(`${wanted}[`));
}

const fields = (lines, violations) =>
  h("dl.record", lines.map((line) => {
    const broken = violations.filter((one) => concerns(one, line));
    return h(`div.${broken.length ? "broken" : ""}`,
      h("dt", line.shown),
      h("dd", h("div.value", JSON.stringify(line.value)), broken.map((one) => h("p", h("strong", one.rule), ` ${one.message}`))));
  }));
