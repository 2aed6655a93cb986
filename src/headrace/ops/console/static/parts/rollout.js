// A rollout's steps.

import { h } from "../dom.js";
import { count, plural } from "../words.js";
import { badge, card, code, command, empty, table, toneOf } from "./blocks.js";

const STEPS = { canary: "Canary partitions", all: "All partitions" };

export function rolloutCard({ id, state, rollout }) {
  if (!rollout) return card("Rollout", empty("It has not begun", state === "APPROVED" && "It is approved, and may be executed."));
  const targets = Object.values(rollout.targets);
  const undecided = rollout.verdict === "inconclusive" && !rollout.outcome;
  return card("Rollout", [
    h("ol.steps", Object.keys(STEPS).map((name) => step(name, rollout)), item("Conclusion", rollout.outcome ?? "not reached")),
    targets.length > 0 && table(["Target", "Status"], targets.map((one) => [code(one.target), badge(one.status)])),
    undecided && h("div.pad.stack", h("p", "The evidence is too thin. A person may let it go on, or stop it:"),
      command(`change decide ${id} proceed --reason "WHY" --key ~/.ssh/id_ed25519`)),
  ], h("span.muted", `Executed by ${rollout.lease.by}`));
}

// A step that has been left behind has passed, if only by a person's decision.
function step(name, rollout) {
  const judged = rollout.judgements.findLast((one) => one.step === name), inHand = rollout.step?.step === name;
  const state = inHand ? (rollout.verdict ?? (rollout.outcome ? "stopped" : "running")) : judged ? "passed" : "not reached";
  const acks = inHand && !rollout.outcome ? Object.values(rollout.acks) : [];
  return item(STEPS[name], state,
    Object.entries(judged?.evidence ?? {}).map(([resource, { records, stricter, looser }]) =>
      `${resource}: of ${plural(records, "record")}, ${count(stricter)} newly refused and ${count(looser)} newly accepted`),
    judged?.reason,
    acks.map((ack) => `${ack.worker} ${ack.fault ? `cannot run it: ${ack.fault}` : "runs it"}`));
}

const item = (title, state, ...lines) =>
  h(`li.${toneOf(state)}`, h("strong", title), " ", badge(state), lines.flat().map((line) => line && h("p.muted", line)));
