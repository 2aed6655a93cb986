import { get, getSeldom } from "../api.js";
import { h } from "../dom.js";
import { alarms, brakeButton } from "../parts/alarms.js";
import { badge, card, code, empty, facts, heading, muted, streamPicker, table, when } from "../parts/blocks.js";
import { chosenStream } from "../parts/choosing.js";
import { consumersCard, contractCard, objectivesCard } from "../parts/contract.js";
import { connectorsCard } from "../parts/feeds.js";
import { mapCard } from "../parts/map.js";
import { count } from "../words.js";

export async function stream(wanted) {
  const all = await get("overview"), name = chosenStream("stream", wanted, all), status = all.streams[name];
  const [{ versions }, cells] = await Promise.all([
    getSeldom(`streams/${name}/contract`, 30),
    getSeldom(`streams/${name}/cells`, 15).catch((error) => ({ error })),
  ]);
  const [contract, previous] = versions;
  return [
    heading([name, " ", badge(status.health)], contract.about.purpose,
      streamPicker("stream", Object.keys(all.streams), name), brakeButton(name, status)),
    h("div.notices", { "data-key": "notices" }, alarms(name, status)),
    h("div.card.strip", facts([
      ["Contract", [contract.label, contract.mode === "observe" && [" ", badge("warning", "observing")]]],
      ["Owner", [contract.owner ?? muted("none named"), contract.team && muted(` · ${contract.team}`)]],
      ["Topic", code(status.topic)],
      ["Workers", count(status.workers)],
      ["Last accepted", status.newest.accepted ? when(status.newest.accepted) : muted("nothing yet")],
      status.previous && ["Previous version", `${status.previous.version}, until ${status.previous.retires}`],
    ])),
    h("div.columns",
      h("div.stack",
        outcomes("By producer", "Producer", status.producers, status.builds),
        outcomes("By contract version", "Contract", status.contracts),
        objectivesCard(contract, status)),
      mapCard(cells)),
    contractCard("Contract", contract),
    previous && contractCard("Previous contract", previous),
    consumersCard(contract, status),
    connectorsCard(Object.entries(all.connectors).filter(([, one]) => one.stream === name)),
  ];
}

function outcomes(title, what, labels, builds = {}) {
  const row = (label, counts) => [label, ...[counts.accepted, counts.quarantined, counts.duplicates].map(count)];
  const rows = Object.entries(labels).flatMap(([label, counts]) => [
    row(h("strong", label), counts),
    ...Object.entries(builds)
      .filter(([build]) => build.startsWith(`${label}@`))
      .map(([build, its]) => row(h("span.inset", `build ${build.slice(label.length + 1)}`), its)),
  ]);
  return card(title, rows.length ? table([what, "#Accepted", "#Quarantined", "#Duplicates"], rows) : empty("No records yet"));
}
