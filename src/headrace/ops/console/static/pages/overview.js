import { get, refresh } from "../api.js";
import { h, svg } from "../dom.js";
import { alerts, stuck } from "../parts/alerts.js";
import { badge, empty, facts, heading, notice, notices } from "../parts/blocks.js";
import { charts, OUTCOMES } from "../parts/charts.js";
import { currentStream } from "../parts/current-stream.js";
import { connectorsCard, joinsCard } from "../parts/connectors.js";
import { activeChanges } from "../parts/active-changes.js";
import { count, plural } from "../format.js";

const RANGES = { 5: "5 min", 15: "15 min", 60: "1 hour" };
let picked = null;

export async function overview(wanted) {
  const all = await get("overview"), streams = Object.entries(all.streams);
  const name = currentStream("overview", wanted, all), status = all.streams[name];
  const age = (Date.now() - new Date(status.moves[0].time)) / 60000;
  const minutes = picked ?? Object.keys(RANGES).find((range) => age < range) ?? "60";
  const [drawn, changes] = await Promise.all([
    get(`streams/${name}/history`, { minutes }).then(
      (history) => charts(history, status),
      (error) => empty("The charts cannot be drawn", error.message)),
    activeChanges(),
  ]);
  const others = [
    ...Object.entries(all.faults).map(([faulty, why]) => notice("warn", `${faulty} cannot run`, why)),
    ...stuck("connector", all.connectors),
    ...stuck("join", all.joins),
  ];
  return [
    heading("Overview", summary(streams.map(([, one]) => one), others.length)),
    notices(streams.map((pair) => alerts(...pair)), others, changes),
    h("div.tiles", { "data-key": "tiles" }, streams.map(([one, its]) => tile(one, its, one === name))),
    h("div.heading.minor", { "data-key": "range" },
      h("div.actions", h("h2", name), h("a", { href: `#/stream/${name}` }, "Contract"), h("a", { href: `#/quarantine/${name}` }, "Quarantine")),
      h("div.segments", { role: "group", "aria-label": "Time shown" }, Object.entries(RANGES).map(([range, title]) =>
        h("button", { "aria-pressed": String(range === minutes), onclick: () => ((picked = range), refresh()) }, title)))),
    drawn,
    connectorsCard(Object.entries(all.connectors)),
    joinsCard(Object.entries(all.joins)),
  ];
}

function summary(streams, others) {
  const unknown = streams.filter((one) => one.health === "unknown").length;
  const troubled = streams.filter((one) => one.gate !== "ok" || !["ok", "unknown"].includes(one.health)).length;
  const whole = plural(streams.length, "stream");
  if (troubled) return `${troubled} of ${whole} ${troubled === 1 ? "needs" : "need"} attention.`;
  if (others) return `${plural(others, "other part")} of the pipeline ${others === 1 ? "needs" : "need"} attention.`;
  return unknown ? `The monitor has not judged ${unknown} of ${whole} in the last minute.` : "Every stream is healthy.";
}

const tile = (name, status, chosen) =>
  h("a.card.tile", { href: `#/overview/${name}`, "aria-current": chosen && "true", "data-key": name },
    h("header", h("h2", name), h("div.actions", status.gate !== "ok" && badge(status.gate), badge(status.health))),
    shares(status),
    facts([
      ["Accepted", count(status.accepted)],
      ["Quarantined", count(status.quarantined)],
      ["Duplicates", count(status.duplicates)],
      ["Still open", count(status.quarantine.open)],
      ["Lag", count(status.lag)],
    ], "figures"));

function shares(status) {
  const whole = OUTCOMES.reduce((sum, [key]) => sum + status[key], 0) || 1;
  let x = 0;
  return svg("svg.shares", { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": "true" },
    OUTCOMES.map(([key, tone]) => {
      const width = (100 * status[key]) / whole;
      return svg(`rect.bar.${tone}`, { x: (x += width) - width, width, height: 1 });
    }));
}
