// What change control is doing to the streams now: the first thing to rule out in an incident.

import { get } from "../api.js";
import { h } from "../dom.js";
import { moment, plural } from "../format.js";
import { notice } from "./blocks.js";
import { isAbandoned, progressText } from "./rollout.js";

// With a stream's name, only what touches that one.
export async function activeChanges(stream) {
  const { proposals, overrides } = await get("changes");
  const own = proposals.filter((one) => !stream || `stream/${stream}` in one.resources);
  const inState = (state) => own.filter((one) => one.state === state);
  const executing = await Promise.all(inState("EXECUTING").map((one) => get(`changes/${one.id}`)));
  const pending = inState("PENDING_APPROVAL").length;
  return [
    executing.map(rollingOut),
    overrides.filter((one) => !stream || one.stream === stream).map(overridden),
    own.filter((one) => one.flagged).map((one) =>
      notice("warn", "A break-glass change awaits review", one.reason, link(one.id), `review ${one.id}`)),
    pending > 0 && notice("plain", `${plural(pending, "change")} ${pending === 1 ? "awaits" : "await"} approval`,
      null, h("a", { href: "#/changes" }, "See proposals"), "pending"),
  ];
}

const link = (id) => h("a", { href: `#/changes/${id}` }, "See the change");

const rollingOut = ({ id, resources, reason, rollout }) =>
  notice(isAbandoned(rollout) ? "warn" : "info", `A change of ${Object.keys(resources).join(", ")} is rolling out`,
    [reason, progressText(rollout)].filter(Boolean).join(" · "), link(id), id);

const overridden = ({ id, stream, rule, field, by, expires, reason }) =>
  notice("warn", `${stream}: ${rule}${field ? ` on ${field}` : ""} is overridden`,
    `Records that break it pass until ${moment(expires)} · ${by}: ${reason}`, null, id);
