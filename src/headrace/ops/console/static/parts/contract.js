// A contract as documentation.

import { h } from "../dom.js";
import { amount, bounds, count } from "../format.js";
import { badge, card, code, empty, muted, table, tag } from "./blocks.js";

const rule = ({ name, terms, severity, description }) =>
  h("div.term",
    h("span", name), " ", severity !== "error" && [badge(severity), " "],
    terms.includes("\n") ? h("pre", terms) : terms && code(terms),
    description && h("p.muted", description));

const fieldRow = (field) => [
  [h("code.name", field.path), h("p.muted", field.type)],
  [
    field.description && h("p", field.description),
    h("div.tags",
      field.marks.map((mark) => (["personal", "deprecated"].includes(mark) ? badge("warning", mark) : tag(mark))),
      field.remove_after && tag(`promised until ${field.remove_after}`),
      Object.entries(field.semantics).map(([key, value]) => tag(`${key}: ${value}`))),
  ],
  field.rules.map(rule),
];

function fieldTable({ fields, rules }) {
  const whole = rules.length ? [[muted("The whole record"), null, rules.map(rule)]] : [];
  return table(["Field", "Meaning", "Rules"], [...fields.map(fieldRow), ...whole]);
}

export function contractCard(title, contract) {
  const { usage, limitations } = contract.about;
  return card(title, [
    [usage && `Usage: ${usage}`, limitations && `Limitations: ${limitations}`, ...contract.unenforced]
      .map((text) => text && h("p.pad.muted", text)),
    contract.types.length ? contract.types.map((type) => [h("h3.pad", type.name), fieldTable(type)]) : fieldTable(contract),
  ], tag(contract.label));
}

const BUILT_IN = {
  unreadExpiry: "read within half of the retention",
  quarantineExpiry: "closed within half of the retention",
  idReuse: "one home key for each id",
};

export function objectivesCard(contract, status) {
  const row = (objective) => {
    const result = status.monitored && status.objectives.find((one) => one.rule === objective.name);
    const value = result?.value == null ? "–" : amount(result.value, objective.unit);
    return [h("strong", objective.name), bounds(objective), h("span", { title: result?.summary }, value), badge(result?.verdict ?? "unknown")];
  };
  const builtIn = (status.monitored ? status.objectives : [])
    .filter(({ kind }) => kind in BUILT_IN)
    .map(({ rule, kind, summary, verdict }) =>
      [h("strong", rule), BUILT_IN[kind], h("span", { title: summary }, "–"), badge(verdict)]);
  const rows = [...contract.objectives.map(row), ...builtIn];
  return card("Objectives", rows.length
    ? table(["Objective", "Must be", "#Now", "Verdict"], rows)
    : empty("No objectives", "A contract states them under slaProperties."));
}

export function consumersCard(contract, status, joins) {
  const groups = Object.entries(status.consumers);
  const pattern = (text) => new RegExp(`^${text.replace(/[^\w*]/g, "\\$&").replaceAll("*", ".*")}$`);
  const own = (consumer) => groups.filter(([group]) => consumer.groups.some((one) => pattern(one).test(group)));
  const lag = (found) => (found.length ? count(Math.max(...found.map(([, one]) => one.lag))) : muted("not seen"));
  const declared = contract.consumers.flatMap(own);
  const about = (group) => (joins.some((join) => group.endsWith(`headrace.${join}`)) ? "a join of this workspace" : "not declared in the contract");
  const rows = [
    ...contract.consumers.map((one) =>
      [h("strong", one.name), one.reads.length ? h("div.tags", one.reads.map(code)) : "every field", lag(own(one))]),
    ...groups.filter((pair) => !declared.includes(pair)).map((pair) => [pair[0], muted(about(pair[0])), lag([pair])]),
  ];
  return card("Consumers", rows.length
    ? table(["Consumer", "Reads", "#Lag"], rows)
    : empty("No consumers", "None is declared in the contract, and no group has read the topic."));
}
