// Finds the page that the address names, and keeps it up to date while it can be seen.

import { dropToken, get, hasToken, keepToken, session } from "./api.js";
import { h, show } from "./dom.js";
import { change } from "./pages/change.js";
import { changes } from "./pages/changes.js";
import { overview } from "./pages/overview.js";
import { quarantine } from "./pages/quarantine.js";
import { signIn } from "./pages/sign-in.js";
import { stream } from "./pages/stream.js";
import { bar } from "./parts/bar.js";
import { empty, notice } from "./parts/blocks.js";
import { clock } from "./format.js";

const EVERY_MS = 3000, LATE_MS = 7000;
const PAGES = { overview, stream, quarantine, changes: (id) => (id ? change(id) : changes()) };
const [top, banner, main] = ["bar", "banner", "page"].map((id) => document.getElementById(id));
let turn = 0, timer, drawn = null;

function route() {
  const [page, name = ""] = location.hash.slice(2).split("/");
  return { page: Object.hasOwn(PAGES, page) ? page : "overview", name: name.replace(/[^\w.-]/g, "") };
}

async function draw() {
  const mine = ++turn, { page, name } = route();
  clearTimeout(timer);
  // A service that hangs gives no error for a while, and old figures must not pass for live ones.
  const late = setTimeout(() => mine === turn && drawn && showError(page, name, new Error("The worker has not answered yet.")), LATE_MS);
  try {
    Object.assign(session, await get("session"));
    if (!drawn && mine === turn) show(top, bar(page, name, "Loading"));
    const content = await PAGES[page](name);
    if (mine !== turn) return;
    drawn = Date.now();
    show(main, content);
    show(banner, []);
    show(top, bar(page, name, "Live"));
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return askForToken();
    showError(page, name, error);
  } finally {
    clearTimeout(late);
  }
  timer = setTimeout(() => document.hidden || draw(), EVERY_MS);
}

function showError(page, name, error) {
  show(top, bar(page, name, "Not live"));
  if (drawn) show(banner, notice("bad", `What you see is from ${clock(drawn)}`, error.message));
  else show(main, empty("This page cannot be shown", error.message, "The console keeps trying."));
}

function askForToken() {
  const refused = hasToken();
  dropToken();
  [drawn, session.role] = [null, null];
  show(top, bar());
  show(banner, []);
  show(main, signIn(refused));
}

function navigate(event) {
  if (location.hash.startsWith("#token=")) {
    keepToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/overview");
  }
  const { page, name } = route();
  document.title = [name, page[0].toUpperCase() + page.slice(1), "Headrace"].filter(Boolean).join(" · ");
  document.querySelector("dialog")?.close();
  // Choosing another stream's charts is no new page.
  if (!(page === "overview" && main.dataset.page === page)) {
    drawn = null;
    main.replaceChildren(h("p.loading", { role: "status" }, "Loading…"));
    if (event) main.focus();
    scrollTo(0, 0);
  }
  main.dataset.page = page;
  draw();
}

addEventListener("hashchange", navigate);
addEventListener("refresh", draw);
document.addEventListener("visibilitychange", () => document.hidden || draw());
document.getElementById("skip").onclick = () => main.focus();
navigate();
