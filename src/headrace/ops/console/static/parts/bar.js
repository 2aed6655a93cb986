import { dropToken, refresh, session } from "../api.js";
import { h } from "../dom.js";

const TABS = { overview: "Overview", stream: "Stream", quarantine: "Quarantine", changes: "Changes" };

export function bar(page, name, state) {
  const brand = h("a.brand", { href: "#/overview" }, h("img", { src: "mark.svg", alt: "" }), "Headrace");
  if (!session.role) return brand;
  const tab = ([to, title]) => {
    const href = name && page !== "changes" && to !== "changes" ? `#/${to}/${name}` : `#/${to}`;
    return h("a", { href, "aria-current": to === page && "page" }, title);
  };
  return [
    brand,
    h("nav", { "aria-label": "Pages" }, Object.entries(TABS).map(tab)),
    h("div.session",
      h(`span.pulse.${{ Live: "good", "Not live": "bad" }[state] ?? "plain"}`, state),
      h("span.tag", { title: `Served by ${session.worker}` }, `${session.env} · ${session.role}`),
      h("button.quiet", { onclick: () => (dropToken(), refresh()) }, "Sign out")),
  ];
}
