import { get, getCached } from "../api.js";
import { h } from "../dom.js";
import { alerts, pauseButton } from "../parts/alerts.js";
import { badge, card, code, empty, facts, heading, muted, notices, streamPicker, table, when } from "../parts/blocks.js";
import { currentStream } from "../parts/current-stream.js";
import { consumersCard, contractCard, objectivesCard } from "../parts/contract.js";
import { connectorsCard } from "../parts/connectors.js";
import { mapCard } from "../parts/map.js";
import { activeChanges } from "../parts/active-changes.js";
import { count } from "../format.js";

export async function stream(wanted) {
  const all = await get("overview"), name = currentStream("stream", wanted, all), status = all.streams[name];
  const [{ versions }, cells, changes] = await Promise.all([
    getCached(`streams/${name}/contract`, 10),
    getCached(`streams/${name}/cells`, 15).catch((error) => ({ error })),
    activeChanges(name),
  ]);
  const [contract, previous] = versions;
  return [
    heading([name, " ", badge(status.health)], contract.about.purpose,
      streamPicker("stream", Object.keys(all.streams), name), pauseButton(name, status)),
    notices(alerts(name, status), changes),
    h("div.card.strip", facts([
      ["Contract", [contract.label, contract.mode === "observe" && [" ", badge("warning", "observing")]]],
      ["Owner", [contract.owner ?? muted("none named"), contract.team && muted(` · ${contract.team}`)]],
      ["Topic", code(status.topic)],
      ["Format", contract.format ?? "JSON, by the contract alone"],
      ["Workers", count(status.workers)],
      ["Last accepted", status.newest.accepted ? when(status.newest.accepted) : muted("nothing yet")],
      status.previous && ["Previous version", `${status.previous.version}, until ${status.previous.retires}`],
    ])),
    h("div.columns.uneven",
      h("div.stack",
        outcomes("By producer", "Producer", status.producers, status.builds),
        outcomes("By contract version", "Contract", status.contracts),
        objectivesCard(contract, status)),
      mapCard(cells)),
    contractCard("Contract", contract),
    previous && contractCard("Previous contract", previous),
    h("div.columns.uneven", rulesCard(status.rules), consumersCard(contract, status, Object.keys(all.joins))),
    connectorsCard(Object.entries(all.connectors).filter(([, one]) => one.stream === name)),
  ];
}

function outcomes(title, what, labels, builds = {}) {
  const row = (label, counts) => [label, ...[counts.accepted, counts.quarantined, counts.duplicates].map(count)];
  const size = ([, counts]) => (counts.accepted ?? 0) + (counts.quarantined ?? 0);
  const rows = Object.entries(labels).sort((a, b) => size(b) - size(a)).flatMap(([label, counts]) => [
    row(h("strong.label", label), counts),
    ...Object.entries(builds)
      .filter(([build]) => build.startsWith(`${label}@`))
      .map(([build, its]) => row(h("span.inset.label", `build ${build.slice(label.length + 1)}`), its)),
  ]);
  return card(title, rows.length ? table([what, "#Accepted", "#Quarantined", "#Duplicates"], rows) : empty("No records yet"));
}

const EFFECTS = { quarantined: "#Quarantined", degraded: "#Warned", observed: "#Observed", overridden: "#Overridden" };

function rulesCard(rules) {
  const effects = Object.keys(EFFECTS).filter((effect) => Object.values(rules).some((counts) => counts[effect]));
  const total = (counts) => effects.reduce((sum, effect) => sum + (counts[effect] ?? 0), 0);
  const rows = Object.entries(rules).sort(([, a], [, b]) => total(b) - total(a))
    .map(([rule, counts]) => [h("strong", rule), ...effects.map((effect) => (counts[effect] ? count(counts[effect]) : muted("–")))]);
  return card("Broken rules",
    rows.length ? table(["Rule", ...effects.map((effect) => EFFECTS[effect])], rows) : empty("None so far"),
    muted("Since the stream began"));
}
