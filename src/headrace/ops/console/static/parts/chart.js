// A small chart over time. The plot stretches to its box, so labels are HTML and keep their size.

import { h, svg } from "../dom.js";
import { bounds, clock, length } from "../format.js";

const WIDTH = 600, HEIGHT = 100;

// `series` lists [key, tone, title]. With `bars` they are stacked; otherwise the first is a line.
export function chart(history, { title, value, series, format, bars, objective, full, none, points = history.points }) {
  const total = (point) => series.reduce((sum, [key]) => sum + point[key], 0);
  const known = points.filter((point) => point[series[0][0]] != null);
  const limits = Object.values(objective?.bounds ?? {}).flat();
  const [low, high] = extent([...known.map(total), ...limits], full, format);
  // A stream younger than the chart's range fills it all the same, down to a dozen steps.
  const steps = Math.max(12, history.points.length), start = history.start + (60 - steps) * history.step;
  const x = (time) => (WIDTH * (time - start)) / (steps * history.step);
  const y = (number) => HEIGHT - (HEIGHT * (number - low)) / (high - low);
  const told = (point) => series.map(([key, , name]) => `${format(point[key])} ${name ?? ""}`.trim()).join(", ");
  const slot = (point) => ({ x: x(point.from), width: WIDTH / steps });
  const label = known.length ? `${title}: latest ${told(known.at(-1))}, highest ${format(Math.max(...known.map(total)))}` : none;
  const plot = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    [0, 50, 100].map((at) => svg("path.rule", { d: `M0 ${at}H${WIDTH}` })),
    svg("g", bars ? known.map((point) => stack(point, series, slot(point), y)) : line(points, series[0], x, y)),
    svg("g", limits.map((limit) => svg("path.limit", { d: `M0 ${y(limit)}H${WIDTH}` }))),
    svg("g", known.map((point) =>
      svg("rect.hover", { ...slot(point), height: HEIGHT }, svg("title", `${clock(point.time)}: ${told(point)}`)))));
  return h(`figure.card.chart.${series.length > 1 ? "wide" : ""}`,
    h("figcaption",
      h("div", h("h3", title), h("b", value ?? "–")),
      h("div.legend",
        series.length > 1 && series.map(([, tone, name]) => h(`span.key.${tone}`, name)),
        objective && h("span.aim", bounds(objective)))),
    h("div.plot",
      h("div.scale", known.length > 0 && [high, low].map((number) => h("span", format(number)))),
      plot,
      !known.length && h("p.nothing", none),
      h("div.times", h("span", clock(start)), h("span", "now"))));
}

// A share that should be full hangs from 100%, so that a small loss can be seen.
function extent(numbers, full, format) {
  if (full) return [Math.max(0, 100 - rounded(100 - Math.min(99, ...numbers))), 100];
  const most = Math.max(1, ...numbers) * 1.05;
  const unit = (format === length && [86400, 3600, 60].find((size) => most >= size)) || 1;
  const high = unit * rounded(most / unit);
  return [0, format(1).endsWith("%") ? Math.min(100, high) : high];
}

function rounded(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= number);
}

function stack(point, series, { x, width }, y) {
  let below = 0;
  return series.map(([key, tone]) => {
    const [bottom, top] = [y(below), y((below += point[key]))];
    return svg(`rect.bar.${tone}`, { x: x + 1, width: width - 2, y: top, height: bottom - top });
  });
}

// A step with no value breaks the line, and a value that stands alone is a dot.
function line(points, [key, tone], x, y) {
  const runs = [[]];
  for (const point of points) point[key] == null ? runs.push([]) : runs.at(-1).push([x(point.time), y(point[key])]);
  return runs.filter((run) => run.length).map((run) => [
    svg(`path.area.${tone}`, { d: `M${run[0][0]} ${HEIGHT}L${run.join("L")}V${HEIGHT}Z` }),
    svg(`path.line.${tone}.${run.length === 1 ? "dot" : ""}`, { d: `M${run.join("L")}h0` }),
  ]);
}
