import { get } from "../api.js";
import { h } from "../dom.js";
import { badge, card, code, empty, heading, muted, signing, table, when } from "../parts/blocks.js";
import { auditCard } from "../parts/audit.js";

export const risks = (resources) =>
  h("div.tags", Object.entries(resources).map(([name, risk]) => h("span", code(name), " ", badge(risk, `${risk} risk`))));

export async function changes() {
  const [{ governed, proposals }, { events }] = await Promise.all([get("changes"), get("audit")]);
  const newest = proposals.toReversed();
  return [
    heading("Changes", "Proposals are made and signed on the command line, with your own key."),
    card("Proposals", newest.length
      ? table(["Proposal", "State", "Changes", "Author", "Proposed"], newest.map(row), (at) => newest[at].id)
      : governed
        ? empty("No proposals yet", "Edit the workspace, and then:", signing('change propose --reason "WHY"'))
        : empty("This environment is not governed", "Files take effect without approval. To require it, write ops/policy.yaml and run:",
          signing("change init"))),
    auditCard(events),
  ];
}

const row = (one) => [
  [h("a", { href: `#/changes/${one.id}` }, one.reason || "No reason given"), h("p.muted", one.id.slice(-8))],
  [badge(one.state), one.flagged && [" ", badge("failed", "break-glass, not reviewed")], one.needs && h("p", muted(`needs ${one.needs}`))],
  risks(one.resources),
  one.author,
  when(one.time),
];
