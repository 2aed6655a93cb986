// The audit trail.

import { h } from "../dom.js";
import { spaced } from "../format.js";
import { badge, card, code, empty, muted, table, tag, when } from "./blocks.js";

const SHOWN_DETAILS = ["step", "verdict", "target", "status", "records", "set", "rule"];

function row({ time, action, by, signed, proposal, resources, details, passed_over: fault }) {
  const tags = SHOWN_DETAILS.filter((key) => details[key] != null).map((key) => tag(`${spaced(key)}: ${details[key]}`));
  return [
    when(time),
    [code(action || "unreadable"), fault && h("p", badge("failed", "passed over"), " ", fault)],
    [by ?? muted("unknown"), " ", signed && badge("ok", "signed")],
    [resources.join(", "), proposal && [" ", h("a", { href: `#/changes/${proposal}` }, proposal.slice(-8))]],
    [details.reason && h("p", String(details.reason)), tags.length > 0 && h("div.tags", tags)],
  ];
}

export const auditCard = (events) =>
  card("Audit trail", events.length
    ? table(["When", "Event", "By", "About", "Details"], events.map(row), (at) => `offset ${events[at].offset}`)
    : empty("Nothing has been recorded", "Replays, pauses, reveals and approvals are kept here for good."),
  events.length > 0 && muted(events.length < 200 ? "Newest first" : "The newest 200"));
