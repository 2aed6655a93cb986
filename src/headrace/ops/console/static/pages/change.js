import { get } from "../api.js";
import { h } from "../dom.js";
import { badge, card, code, empty, facts, heading, muted, notice, notices, signing, table, toneOf, when } from "../parts/blocks.js";
import { rolloutCard } from "../parts/rollout.js";
import { auditCard } from "../parts/audit.js";
import { count, moment, percent } from "../format.js";
import { risks } from "./changes.js";

const OPEN = ["PENDING_APPROVAL", "APPROVED", "DRAFT"];

export async function change(id) {
  const [one, { events }] = await Promise.all([get(`changes/${id}`), get("audit", { proposal: id })]);
  return [
    heading([one.reason || "Proposal", " ", badge(one.state)], one.id, h("a", { href: "#/changes" }, "All changes")),
    notices(
      one.closing && notice(toneOf(one.state), closed(one), one.closing.reason),
      one.flagged && notice("bad", "Break-glass, and not yet reviewed", signing(`change review ${one.id} --reason "WHY"`))),
    h("div.card.strip", facts([
      ["Author", one.author],
      ["Proposed", when(one.time)],
      OPEN.includes(one.state) && ["Expires", moment(one.expires)],
      one.undoes && ["Undoes", h("a", { href: `#/changes/${one.undoes}` }, one.undoes.slice(-8))],
      ["Changes", risks(one.resources)],
    ])),
    card("Diff", h("div.diff", one.diff.map(line))),
    h("div.columns", impactCard(one), approvalsCard(one)),
    rolloutCard(one),
    auditCard(events),
  ];
}

function closed({ state, closing, rollout }) {
  if (rollout?.outcome === "withdrawn") return "It was withdrawn, and workers run the version before";
  return state === "DRAFT" ? "It was sent back; propose it again" : `${state === "EXECUTING" ? "Stopped" : "Closed"} by ${closing.by}`;
}

function line(text) {
  const kind = /^(--- running|\+\+\+ proposed)\/|^@@/.test(text) ? "place" : { "+": "good", "-": "bad" }[text[0]];
  return h(`div.${kind ?? ""}`, text.replace(/\r$/, "") || " ");
}

function impactCard({ impact, findings, expect }) {
  const rows = Object.entries(impact).map(([name, one]) => [h("strong", name), ...[one.sampled, one.more, one.fewer].map(count)]);
  return card("Impact", [
    rows.length ? table(["Stream", "#Sampled", "#Newly refused", "#Newly accepted"], rows) : empty("No records were sampled"),
    h("ul.pad", findings.map((finding) => h("li", finding))),
    h("p.pad.muted", `The author expects ${percent(expect.stricter)} more to be refused, and ${percent(expect.looser)} more to be accepted.`),
  ]);
}

const approvalsCard = ({ id, digest, state, approvals, needs }) =>
  card("Approvals", [
    approvals.length ? table(["Approved by", "When"], approvals.map((one) => [h("strong", one.by), when(one.time)])) : h("p.pad.muted", "None so far."),
    state === "PENDING_APPROVAL"
      ? h("div.pad.stack", h("p", `It needs ${needs}. This signs exactly what is shown here:`), signing(`change approve ${id} --digest ${digest}`))
      : h("p.pad", muted("Digest "), code(digest)),
  ]);
