// A stream's charts. Beside an objective, the large figure is the monitor's, over the objective's window.

import { h } from "../dom.js";
import { amount, count, length, percent, short } from "../format.js";
import { badge, muted } from "./blocks.js";
import { chart } from "./chart.js";

export const OUTCOMES = [
  ["accepted", "good", "accepted"],
  ["quarantined", "bad", "quarantined"],
  ["duplicates", "plain", "duplicates"],
];

export function charts(history, status) {
  const latest = (key, format) => {
    const point = history.points.findLast((one) => one[key] != null);
    return point && format(point[key]);
  };
  const line = (title, key, format, { kind, tone = "info", ...more }) => {
    const objective = history.objectives.find((one) => one.kind === kind);
    const result = status.monitored && status.objectives.find((one) => one.rule === objective?.name);
    const value = result?.value == null
      ? latest(key, format)
      : [amount(result.value, objective.unit), " ", badge(result.verdict)];
    return chart(history, { title, value, series: [[key, tone]], format, objective, ...more });
  };
  const received = history.points.reduce((sum, point) => sum + point.received, 0);
  const quiet = "No records in this time";
  return h("div.charts", { "data-key": "charts" },
    chart(history, {
      title: `Records, each ${length(history.step / 1000)}`,
      value: [count(received), " ", muted("received")],
      series: OUTCOMES, format: short, bars: true, none: quiet,
    }),
    line("Violation rate", "violation_percent", percent, { kind: "violationRate", tone: "bad", none: quiet }),
    line("Completeness", "completeness_percent", percent, { kind: "completeness", full: true, none: quiet }),
    line("Freshness", "freshness_seconds", length, { kind: "freshness", none: "Nothing accepted yet" }),
    line("Lag", "lag", short, { none: quiet }),
    line("Quarantine depth", "quarantine_open", short, { tone: "warn", none: quiet }),
    line("Oldest in quarantine", "quarantine_age_seconds", length, { kind: "quarantineAge", tone: "warn", none: quiet }),
    line("Replay success", "replay_success_percent", percent, { tone: "good", none: "Nothing replayed yet" }),
    acknowledgements(history, status.time_to_acknowledge.median_seconds));
}

function acknowledgements(history, median) {
  const points = history.acknowledgements
    .filter(({ time }) => time >= history.start)
    .map((ack) => ({ ...ack, from: ack.time - (ack.time % history.step) }));
  return chart(history, {
    title: "Time to acknowledge",
    value: median == null ? null : [length(median), " ", muted("median")],
    series: [["seconds", "info"]], format: length, bars: true, points, none: "None in this time",
  });
}
