// Which stream a page is about.

import { Failure } from "../api.js";

const WORST_FIRST = ["stale", "degraded", "paused"];

// Without a name, the one that most needs a look. The address then keeps it, so it does not change underfoot.
export function currentStream(page, name, { streams, faults }) {
  if (name && !Object.hasOwn(streams, name)) throw new Failure(404, faults[name] ?? `There is no stream ${name}.`);
  if (name) return name;
  const rank = (one) => (WORST_FIRST.indexOf(one.health) + 4) % 4;
  const [worst] = Object.entries(streams).sort(([, a], [, b]) => rank(a) - rank(b) || b.received - a.received);
  if (!worst) throw new Failure(404, Object.values(faults).join("\n"));
  if (["", "#/", `#/${page}`].includes(location.hash)) history.replaceState(null, "", `#/${page}/${worst[0]}`);
  return worst[0];
}
