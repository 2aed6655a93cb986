// A rollout's steps, and the commands that move it on.

import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { badge, card, code, signing, table, toneOf } from "./blocks.js";

const STEPS = { canary: "Canary partitions", all: "All partitions" };
const WHY = '--reason "WHY"';

const isUndecided = (rollout) => rollout.verdict === "inconclusive" && !rollout.outcome;
export const isAbandoned = (rollout) => isUndecided(rollout) || rollout.lease.expires < Date.now();

export function progressText(rollout) {
  const place = rollout.outcome ?? (rollout.step ? `on trial on ${STEPS[rollout.step.step].toLowerCase()}` : "beginning");
  if (isUndecided(rollout)) return `${place}, with too few records to tell; it waits for a person`;
  return isAbandoned(rollout) ? `${place}; its executor has gone, so it waits for a person` : place;
}

export function rolloutCard(one) {
  const { rollout } = one, next = nextCommands(one);
  const advice = next.length > 0 && h("div.pad.stack.close", next.map(([words, line]) => [h("p", words), signing(line)]));
  if (!rollout) return card("Rollout", advice || h("p.pad.muted", "It has not begun."));
  const targets = Object.values(rollout.targets), spans = Object.values(rollout.accepted).flat();
  return card("Rollout", [
    h("ol.steps", Object.keys(STEPS).map((name) => step(name, rollout)), item("Conclusion", rollout.outcome ?? "not reached")),
    targets.length > 0 && table(["Task", "Status", "Result"], targets.map((task) => [code(task.target), badge(task.status), result(task)])),
    spans.length > 0 && table(["What the withdrawn version accepted", "#Partition", "#From offset", "#Up to"],
      spans.map((span) => [code(span.topic), ...[span.partition, span.start, span.stop].map(String)])),
    advice,
  ], h("span.muted", `Executed by ${rollout.lease.by}`));
}

function nextCommands({ id, state, rollout, undoes, resources }) {
  const execute = `change execute ${id}`, back = `change rollback ${id} ${WHY}`;
  if (state === "APPROVED") return [["It is approved. This rolls it out:", execute]];
  if (state === "SUCCEEDED") return undoes || "policy" in resources ? [] : [["While it is the running version, this takes it back:", back]];
  if (state !== "EXECUTING") return [];
  return [
    isUndecided(rollout) && ["The evidence is too thin. Someone other than the author may let it go on:", `change decide ${id} proceed ${WHY}`],
    isAbandoned(rollout) && ["No one is executing it now. This resumes it:", execute],
    !rollout.outcome && ["This stops it, and goes back to the running version:", back],
  ].filter(Boolean);
}

function result({ target, details: { error, changes, selected, recovered, waiting } }) {
  if (error || changes) return error ?? (changes.length ? changes.map((line) => h("p", line)) : "Nothing had to be made");
  if (!target.startsWith("replay/") || selected == null) return null;
  if (!selected) return "No record was refused by the losing version alone";
  return `${plural(selected, "record")} that the losing version held up: ${waiting ?? `${count(recovered)} accepted`}`;
}

// A step that has been left behind has passed, if only by a person's decision.
function step(name, rollout) {
  const judged = rollout.judgements.findLast((one) => one.step === name), inHand = rollout.step?.step === name;
  const state = inHand ? (rollout.verdict ?? (rollout.outcome ? "stopped" : "running")) : judged ? "passed" : "not reached";
  const acks = inHand && !rollout.outcome ? Object.values(rollout.acks) : [];
  return item(STEPS[name], state,
    Object.entries((inHand && rollout.step.partitions) || {}).map(([resource, slots]) =>
      `${resource}: ${slots.length === 1 ? "partition" : "partitions"} ${slots.join(", ")}`),
    Object.entries(judged?.evidence ?? {}).map(([resource, { records, stricter, looser }]) =>
      `${resource}: of ${plural(records, "record")}, ${count(stricter)} newly refused and ${count(looser)} newly accepted`),
    rollout.outcome !== "withdrawn" && judged?.reason,
    acks.map((ack) => `${ack.worker} ${ack.fault ? `cannot run it: ${ack.fault}` : "runs it"}`));
}

const item = (title, state, ...lines) =>
  h(`li.${toneOf(state)}`, h("strong", title), " ", badge(state), lines.flat().map((line) => line && h("p.muted", line)));
