// Chooses the view from the address, and keeps it and the banner of trouble up to date.

import { current } from "./address.js";
import { askForToken, get } from "./api.js";
import { capture, captures } from "./captures.js";
import { compare } from "./compare.js";
import { h, show } from "./dom.js";
import { second } from "./format.js";
import { incident, incidents } from "./incidents.js";
import { overview } from "./overview.js";
import { errorCard } from "./parts.js";
import { banner, troublesOf, worstFirst } from "./trouble.js";

const REFRESH_MS = 2000;
const VIEWS = new Map([
  ["", [overview]],
  ["incidents", [incidents, incident]],
  ["captures", [captures, capture]],
  ["compare", [compare]],
]);
const byId = (id) => document.getElementById(id);
let latestRefresh = 0;
let timer;
let announced = "";
// A visit lasts until the address changes. Its view keeps in `memory` what must outlast a refresh.
let visit = { memory: {} };

function announce(status) {
  const headlines = worstFirst(status).flatMap((engine) =>
    troublesOf(engine, status).slice(0, 1).map(({ label }) => `${engine.name}: ${label}`),
  );
  const news = headlines.join(", ") || "No trouble";
  if (news !== announced) byId("announcer").textContent = announced = news;
  document.title = [...headlines.slice(0, 1), "sglang-watchdog"].join(" · ");
}

// A view may take long to load, so the banner does not wait for it, and its loads do not pile up.
async function draw(status) {
  const mine = visit;
  mine.next = status;
  if (mine.drawing) return;
  mine.drawing = true;
  while (mine.next && mine === visit) {
    const { name, argument, query } = current();
    const [list, one = list] = VIEWS.get(name) ?? VIEWS.get("");
    const context = { status: mine.next, argument, query, memory: mine.memory, refresh };
    mine.next = null;
    const content = await (argument ? one : list)(context).catch((error) => errorCard(error, refresh));
    if (mine !== visit) return;
    show(byId("view"), h("div", { "data-key": name }, content));
    byId("view").ariaBusy = null;
    if (mine.isNewPlace) {
      mine.isNewPlace = false;
      byId("view").focus({ preventScroll: true });
      scrollTo(0, 0);
    }
  }
  mine.drawing = false;
}

// The address stays, so a link from a page leads to its incident once the token is given.
async function showRefusal(error) {
  visit = { memory: {} };
  show(byId("trouble"));
  show(byId("outage"));
  show(byId("view"), errorCard(error, refresh));
  byId("view").ariaBusy = null;
  byId("pulse").textContent = "Not signed in";
  document.title = "Not signed in · sglang-watchdog";
  if (error.status === 401 && !byId("sign-in").open && (await askForToken())) refresh();
}

async function refresh() {
  clearTimeout(timer);
  const thisRefresh = ++latestRefresh;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.view === current().name ? "page" : null;
  }
  try {
    const [status, { incidents: recent }] = await Promise.all([get("api/status"), get("api/incidents", { limit: 30 })]);
    const isOpen = (each) => each.resolved_at == null;
    const missesSome = recent.filter(isOpen).length < status.open_incidents;
    const all = missesSome ? (await get("api/incidents", { limit: 200 })).incidents : recent;
    if (thisRefresh !== latestRefresh) return;
    Object.assign(status, { recent, open: all.filter(isOpen) });
    show(byId("trouble"), banner(status));
    show(byId("outage"));
    byId("pulse").textContent = `Updated ${second(status.now)}`;
    announce(status);
    draw(status);
  } catch (error) {
    if (thisRefresh !== latestRefresh) return;
    if (error.status === 401 || error.status === 403) {
      showRefusal(error);
      // Only a token ends a 401, and each further try would count as a refusal.
      if (error.status === 401) return;
    } else {
      show(byId("outage"), `${error.message} What is shown below is out of date.`);
      document.title = "No answer · sglang-watchdog";
    }
  }
  // A hidden tab goes on, so that its title stays true. The browser slows its timers.
  timer = setTimeout(refresh, document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
}

addEventListener("hashchange", () => {
  // A filter that has changed the address keeps the focus. After a link, the new view takes it.
  const byControl = document.activeElement.matches("main select, main input, main button");
  visit = { memory: {}, isNewPlace: !byControl };
  byId("view").ariaBusy = "true";
  refresh();
});
document.addEventListener("visibilitychange", refresh);
refresh();
