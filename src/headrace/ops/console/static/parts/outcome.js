// What a dry run found, and how far a replay or discard has come.

import { h } from "../dom.js";
import { count, plural, spaced } from "../format.js";
import { code, facts, notice, table } from "./blocks.js";
import { flattened } from "./record.js";

const COUNTS = ["replayed", "recovered", "duplicates", "failed_again", "discarded"];

const remarks = ({ skipped = {}, older_than_window: old, repaired_before: again }) => [
  again > 0 && notice("info", `${plural(again, "record")} had a repair that failed`, "It is left out, and they start from the original."),
  Object.entries(skipped).map(([why, number]) => notice("warn", `${plural(number, "record")} left as they are`, why)),
  old > 0 && notice("warn", `${plural(old, "record")} arrived before the dedupe window`, "A copy accepted before it is not remembered."),
];

export function dryRun({ action, dry_run: found }) {
  if (action === "discard") {
    return notice("warn", `${plural(found.selected, "record")} would be closed without a replay`, "They could not be replayed afterwards.");
  }
  return [
    facts([
      ["Selected", count(found.selected)],
      ["Would pass", h("span.toned.good", count(found.would_pass))],
      ["Duplicates", count(found.duplicates)],
      ["Would fail", h(`span.toned.${found.would_fail ? "bad" : ""}`, count(found.would_fail))],
    ], "figures"),
    found.groups.length > 0 && table(["#Would fail", "Rule", "Example"],
      found.groups.map((group) => [count(group.count), [group.rule, " ", group.field && code(group.field)], group.example])),
    found.sample.length > 0 && table(["Sample record", "Field", "Before", "After"], found.sample.flatMap(changes)),
    remarks(found),
  ];
}

function changes({ id, before, after }) {
  const byField = (record) => new Map([...flattened(record, "", "")].map((line) => [line.shown, JSON.stringify(line.value)]));
  const was = byField(before), now = byField(after), name = () => code(id.slice(0, 8));
  const changed = [...new Set([...was.keys(), ...now.keys()])].filter((field) => was.get(field) !== now.get(field));
  return changed.length
    ? changed.map((field) => [name(), code(field), was.get(field) ?? "–", now.get(field) ?? "–"])
    : [[name(), "No change that is shown", "", ""]];
}

export function outcome({ state, progress, result, error }) {
  if (state === "failed") return notice("bad", "It failed", error);
  if (state !== "done") {
    const { doing = "starting", done, total } = progress ?? {};
    const words = state === "trying" ? "Trying the records…" : `${doing} ${done == null ? "" : count(done)}${total ? ` of ${count(total)}` : ""}`;
    return h("label.field", h("span", words), h("progress", total ? { value: done, max: total } : {}));
  }
  if (result.waiting) return notice("info", `${plural(result.selected, "record")} queued`, result.waiting);
  return [h("p", COUNTS.filter((key) => key in result).map((key) => `${count(result[key])} ${spaced(key)}`).join(", ")), remarks(result)];
}
