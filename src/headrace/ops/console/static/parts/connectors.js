// Connectors and joins.

import { h } from "../dom.js";
import { count } from "../format.js";
import { badge, card, muted, table, when } from "./blocks.js";

const state = (health, reasons) => [badge(health), reasons.map((reason) => reason && h("p.muted", reason))];

export const connectorsCard = (connectors) =>
  connectors.length > 0 && card("Connectors",
    table(["Connector", "Health", "Stream", "#Items", "#Passes", "#Pages in this pass", "#Gaps", "Last pass", "Watermark"],
      connectors.map(([name, one]) => [
        h("strong", { title: one.promise }, name),
        state(one.health, [one.reason]),
        one.stream,
        ...[one.items, one.passes, one.pages, one.gap_count].map(count),
        one.finished_at ? when(one.finished_at) : muted("none yet"),
        one.watermark ?? muted("none"),
      ])));

export const joinsCard = (joins) =>
  joins.length > 0 && card("Joins",
    table(["Join", "Health", "#Received", "#Matches", "#Late", "#Lag", "#Workers"],
      joins.map(([name, one]) => [
        h("strong", name),
        state(one.health, one.waiting),
        ...[one.received, one.matches, one.late, one.lag, one.workers].map(count),
      ])));
