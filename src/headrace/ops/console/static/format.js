// Numbers and times, as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const OPERATORS = {
  mustBe: "exactly",
  mustNotBe: "other than",
  mustBeGreaterThan: "above",
  mustBeGreaterOrEqualTo: "at least",
  mustBeLessThan: "below",
  mustBeLessOrEqualTo: "at most",
  mustBeBetween: "between",
  mustNotBeBetween: "not between",
};

export const count = (number) => (number ?? 0).toLocaleString("en");
export const short = (number) => compact.format(number);
export const percent = (number) => `${+number.toFixed(2)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const spaced = (name) => name.toLowerCase().replaceAll("_", " ");

export function length(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? UNITS.at(-1);
  return `${+(seconds / size).toFixed(seconds / size < 10 ? 1 : 0)} ${unit}`;
}

export const ago = (time) => `${length(Math.max(0, Math.round((Date.now() - new Date(time)) / 1000)))} ago`;
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const moment = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const amount = (value, unit) =>
  [value].flat().map({ seconds: length, percent }[unit] ?? count).join(" and ");

export const bounds = ({ bounds, unit }) =>
  Object.entries(bounds).map(([name, limit]) => `${OPERATORS[name]} ${amount(limit, unit)}`).join(" and ");
