// A replay or a discard: choose, try, and then act on exactly what was tried.

import { get, post, refresh } from "../api.js";
import { h, show } from "../dom.js";
import { plural } from "../format.js";
import { notice, tag } from "./blocks.js";
import { field, form, openDialog } from "./dialog.js";
import { dryRun, outcome } from "./outcome.js";

const VERBS = { replay: "Replay", discard: "Discard" };
const SQL = { spellcheck: "false", autocapitalize: "off", autocomplete: "off" };

export function openPlan({ name, versions, types, action, select }) {
  const result = h("div.stack", { "aria-live": "polite" }), controls = h("fieldset", draftFields(action, select, versions, types));
  let edits = 0;
  const follow = async (plan, wanted = () => true) => {
    while (dialog.open && wanted() && ["trying", "running"].includes(plan.state)) {
      show(result, outcome(plan));
      await new Promise((resolve) => setTimeout(resolve, 300));
      plan = await get(`plans/${plan.id}`);
    }
    return plan;
  };
  const run = (tried) => async ({ reason, rate }) => {
    const begun = await post(`plans/${tried.id}/run`, { reason, rate: rate ? Number(rate) : null });
    controls.disabled = true;
    const ended = await follow(begun).catch((error) => ({ state: "failed", error: error.message }));
    result.replaceChildren();
    show(result, [h("h3", "Outcome"), outcome(ended)]);
    controls.disabled = false;
    dialog.querySelector("button").focus();
    refresh();
  };
  const tryOut = async ({ where, set = "", version, type }) => {
    const mine = edits, draft = {
      action,
      select: { ...select, where: where.trim() || null, type: type || null },
      set: set.split("\n").filter((line) => line.trim()),
      version: version ? Number(version) : null,
    };
    result.replaceChildren();
    const plan = await follow(await post(`streams/${name}/plans`, draft), () => mine === edits);
    result.replaceChildren();
    if (mine === edits) show(result, plan.state === "ready" ? [h("h3", "Dry run"), dryRun(plan), confirmation(plan, run(plan))] : outcome(plan));
  };
  // A dry run speaks only for the form as it was.
  controls.oninput = () => (edits++, result.replaceChildren());
  const dialog = openDialog(`${VERBS[action]} records of ${name}`, form(tryOut, controls), result);
}

function draftFields(action, select, versions, types) {
  const chosen = Object.entries(select).filter(([, value]) => value).map(([key, value]) => tag(`${key}: ${value}`));
  const example = select.field ? `${select.field}=…` : "currency=upper(currency)";
  return [
    h("div.tags", chosen.length ? chosen : tag("every open record")),
    types.length > 0 && field("Record type", "Optional: only records of this type.",
      h("select", { name: "type" }, ["", ...types].map((type) => h("option", { value: type }, type || "Any")))),
    field("Only where", "Optional: a SQL condition, as for --where.", h("input.sql", { ...SQL, name: "where", autofocus: action === "discard" })),
    action === "replay" && field("Repair", "Optional: one FIELD=EXPRESSION a line, in SQL, as for --set.",
      h("textarea.sql", { ...SQL, name: "set", rows: 2, placeholder: example, autofocus: true })),
    versions.length > 1 && field("Major version", "The condition and the repair read records of this version.",
      h("select", { name: "version" }, versions.map((major) => h("option", String(major))))),
    h("button", "Dry run"),
  ];
}

function confirmation({ action, dry_run: { selected } }, run) {
  if (!selected) return notice("plain", "There is nothing to do", "No open record is selected.");
  return form(run,
    h("div.pair",
      field("Reason", "It goes into the audit.", h("input", { name: "reason", required: action === "discard" })),
      action === "replay" && field("Records a second", "Optional.", h("input", { name: "rate", type: "number", min: 1 }))),
    h("div.actions",
      h(`button.${action === "discard" ? "danger" : "primary"}`, `${VERBS[action]} ${plural(selected, "record")}`),
      h("small.muted", "Records that came after the dry run are left alone.")));
}
