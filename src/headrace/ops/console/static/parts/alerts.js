// What is wrong with a stream now, and what an operator can do about it.

import { get, isOperator, post, refresh } from "../api.js";
import { h } from "../dom.js";
import { ago, length, plural } from "../format.js";
import { muted, notice, signing } from "./blocks.js";
import { field, form, openDialog } from "./dialog.js";

export function alerts(name, { paused, waiting, gate, breaches, stale_rows: stale, undelivered_alerts: undelivered }) {
  const about = (tone, title, text, action, key = title) => notice(tone, title, text, action, `${name} ${key}`);
  return [
    paused && about("info", `${name} is paused`, `${paused.by}, ${ago(paused.time)}: ${paused.reason}`),
    waiting.map((reason) => about("warn", `${name} is waiting`, reason, null, reason)),
    gate === "unattended" && about("warn", `${name} has records and no worker`, "Start one with headrace run."),
    breaches.map((breach) => about("bad", `${name}: ${breach.rule} is breached`, details(breach), answer(name, breach), breach.id)),
    stale > 0 && about("warn", `${name} has ${plural(stale, "stale row")}`, "The latest change of each was quarantined, so consumers do not have it.", null, "stale"),
    undelivered > 0 && about("warn", `${name}: the webhook has not taken ${plural(undelivered, "alert")}`),
  ];
}

// A connector or a join that is stuck.
export const stuck = (kind, all) =>
  Object.entries(all)
    .filter(([, one]) => !["ok", "finished"].includes(one.health))
    .map(([name, one]) => notice(one.health === "failed" ? "bad" : "warn",
      `The ${kind} ${name} ${STUCK[one.health] ?? "is waiting"}`, one.health === "unattended" ? "Start one with headrace run." : one.reason ?? one.waiting?.join("\n"), null, `${kind} ${name}`));

const STUCK = { failed: "has failed", unattended: "has no worker" };

const details = ({ summary, since, owner, builds }) =>
  [`${summary}.\nBegan ${ago(since)}`, owner && `owner ${owner}`, builds.length && `from ${builds.join(", ")}`]
    .filter(Boolean).join(" · ");

function answer(name, { id, acknowledged }) {
  if (acknowledged) return muted(`Acknowledged by ${acknowledged.by} after ${length(acknowledged.seconds)}`);
  const onclick = () => post(`streams/${name}/ack`, { breach: id }).then(refresh, failed);
  return isOperator() ? h("button", { onclick }, "Acknowledge") : muted("Not acknowledged");
}

const failed = (error) => openDialog("That did not work", h("p", error.message));

export function pauseButton(name, status) {
  const verb = status.paused ? "Resume" : "Pause";
  const onclick = () => get("changes").then(({ governed }) => (governed ? signed : unsigned)(name, verb), failed);
  return isOperator() && h("button", { onclick }, `${verb}…`);
}

const signed = (name, verb) =>
  openDialog(`${verb} ${name}`,
    h("p", "This environment is governed, so this takes your signature. Run it in the workspace:"),
    signing(`${verb.toLowerCase()} ${name} --reason "WHY"`));

function unsigned(name, verb) {
  const act = async ({ reason }) => {
    await post(`streams/${name}/brake`, { paused: verb === "Pause", reason });
    dialog.close();
    refresh();
  };
  const effect = verb === "Pause"
    ? "Every worker stops judging this stream. Producers can go on writing, but resume before unread records expire."
    : "The stream goes on from where it stopped.";
  const dialog = openDialog(`${verb} ${name}`,
    form(act,
      h("p", effect),
      field("Reason", "It goes into the audit.", h("input", { name: "reason", required: true, autofocus: true })),
      h("button.primary", verb)));
}
