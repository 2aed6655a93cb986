// Geohash cells on a grid of latitude and longitude. It needs no tiles.

import { h, svg } from "../dom.js";
import { plural } from "../format.js";
import { card, empty, muted } from "./blocks.js";

const WIDTH = 560, HEIGHT = 440, KM_PER_DEGREE = 111.2;
const WITHHELD = {
  personal: ["Positions are personal here", "The contract tags them, so the map shows none."],
  "no-position": ["This stream has no position", "Name its latitude and longitude under geohash in the pipeline."],
};

export function mapCard({ withheld, error, records, cells }) {
  const title = "Recent positions";
  if (error) return card(title, empty("The map cannot be drawn", error.message));
  if (!cells.length) return card(title, empty(...(WITHHELD[withheld] ?? ["No accepted record has a position yet"])));
  const about = `${plural(records, "record")} in ${plural(cells.length, "cell")}`;
  const legend = h("p.pad.muted", `Geohash cells of ${cells[0].geohash.length} characters. The strongest colour is ${plural(cells[0].count, "record")}.`);
  return card(title, [map(cells, about), legend], muted(about));
}

function map(cells, about) {
  const edge = (pick, side) => pick(...cells.map((cell) => cell[side]));
  const [south, north, west, east] = [edge(Math.min, "south"), edge(Math.max, "north"), edge(Math.min, "west"), edge(Math.max, "east")];
  const [lat, lon] = [(south + north) / 2, (west + east) / 2];
  const squeeze = Math.max(0.1, Math.cos((lat * Math.PI) / 180));
  const scale = 0.8 * Math.min(WIDTH / ((east - west) * squeeze), HEIGHT / (north - south));
  const x = (degrees) => WIDTH / 2 + (degrees - lon) * squeeze * scale;
  const y = (degrees) => HEIGHT / 2 - (degrees - lat) * scale;
  const square = (cell) =>
    svg("rect.cell", {
      x: x(cell.west), y: y(cell.north),
      width: Math.max(3, x(cell.east) - x(cell.west)), height: Math.max(3, y(cell.south) - y(cell.north)),
      "fill-opacity": 0.12 + (0.88 * cell.count) / cells[0].count,
    }, svg("title", `${cell.geohash}: ${plural(cell.count, "record")}`));
  const km = round((100 / scale) * KM_PER_DEGREE);
  return svg("svg.map", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${about}, around ${degrees(lat, "NS")} ${degrees(lon, "EW")}` },
    ticks(lat, HEIGHT / scale, 90).map((at) =>
      [svg("path.rule", { d: `M0 ${y(at)}H${WIDTH}` }), svg("text", { x: 6, y: y(at) - 4 }, degrees(at, "NS"))]),
    ticks(lon, WIDTH / scale / squeeze, 180).map((at) =>
      [svg("path.rule", { d: `M${x(at)} 0V${HEIGHT}` }), svg("text", { x: x(at) + 4, y: 14 }, degrees(at, "EW"))]),
    cells.map(square),
    svg("path.ruler", { d: `M${WIDTH - 14} ${HEIGHT - 12}h${(-km / KM_PER_DEGREE) * scale}` }),
    svg("text", { x: WIDTH - 14, y: HEIGHT - 18, "text-anchor": "end" }, km < 1 ? `${+(km * 1000).toPrecision(1)} m` : `${km} km`));
}

const degrees = (number, sides) => `${+Math.abs(number).toFixed(5)}°${sides[+(number < 0)]}`;

function round(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [5, 2, 1].find((step) => step * power <= number * 1.001);
}

function ticks(middle, span, most) {
  const step = round(span / 3);
  return [-4, -3, -2, -1, 0, 1, 2, 3, 4]
    .map((away) => (Math.round(middle / step) + away) * step)
    .filter((at) => Math.abs(at - middle) < span * 0.42 && Math.abs(at) <= most);
}
