// Logging in, choosing the page, and keeping it fresh.

import { LoggedOut, get, session, streamEvents } from "./api.js";
import { html, update } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { jobsPage } from "./jobs.js";
import { nodePage } from "./node.js";
import { releasesPage } from "./releases.js";
import { volumesPage } from "./volumes.js";

/** However much happens, a page asks the head no more often than this. */
const SHORTEST_PAUSE_MS = 1000;
/** For what no event tells of, such as logs and sensors. */
const LONGEST_PAUSE_MS = 5000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const nav = document.querySelector("nav");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Aborts the loops of the page that is showing. */
let visit = new AbortController();

function showFault(text) {
  byId("fault").hidden = !text;
  update(byId("fault"), text);
}

function showLogin(complaint) {
  visit.abort();
  session.token = null;
  nav.hidden = true;
  byId("log-out").hidden = true;
  byId("live").textContent = "";
  document.title = "Rigboot";
  showFault(complaint);
  const token = html("input", { id: "token", type: "password", required: true, autocomplete: "current-password", pattern: " *[0-9a-fA-F]{64} *", title: "64 hexadecimal digits" });
  const onsubmit = (event) => {
    event.preventDefault();
    session.token = token.value.trim();
    showPage();
  };
  main.replaceChildren(html("form", { class: "card", onsubmit },
    html("h1", {}, "Log in"), html("label", { for: "token" }, "Token"), token, html("button", {}, "Log in"),
    html("p", { class: "faint" }, "On the head, “rigboot token create NAME --admin” makes one.")));
  token.focus();
}

function choosePage(refreshSoon) {
  const [path, query] = location.hash.slice(1).split("?");
  const node = path.match(/^\/nodes\/([\w:-]+)$/)?.[1];
  const page = new Map([["/releases", releasesPage], ["/volumes", volumesPage], ["/jobs", jobsPage]]).get(path);
  const section = page ? `#${path}` : "#/";
  for (const link of nav.children) link.ariaCurrent = link.hash === section ? "page" : null;
  if (node) return nodePage(node, refreshSoon);
  return page ? page() : fleetPage(new URLSearchParams(query), refreshSoon);
}

async function showPage() {
  // A token in the address must not stay there, to be bookmarked or shared.
  if (location.hash.startsWith("#token=")) {
    session.token = location.hash.slice(7);
    history.replaceState(null, "", "#/");
  }
  if (!session.token) return showLogin();
  visit.abort();
  const { signal } = (visit = new AbortController());
  let page;
  let onEvent = () => {};
  let onRefreshRequest = () => {};
  listen(signal, (events) => events.some((event) => page?.isConcerned(event)) && onEvent());
  while (!signal.aborted) {
    const eventArrived = new Promise((resolve) => (onEvent = resolve));
    const refreshRequested = new Promise((resolve) => (onRefreshRequest = resolve));
    try {
      const status = await get("status");
      if (signal.aborted) return;
      session.admin = status.admin;
      if (!page) {
        page = choosePage(() => onRefreshRequest());
        nav.hidden = false;
        byId("log-out").hidden = false;
        document.title = `${page.title} · Rigboot`;
        main.replaceChildren(...page.elements);
        main.focus();
      }
      await page.refresh();
      if (signal.aborted) return;
      const refused = status.config_fault ? [`${status.config_fault}; the head keeps its last good configuration`] : [];
      showFault([...status.faults, ...refused].join(" · "));
      byId("live").textContent = status.admin ? "● live" : "● live, read-only";
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof LoggedOut) return showLogin("That token is not valid.");
      const isAway = error instanceof TypeError;
      showFault(isAway ? "The head does not answer, so this page may be out of date." : error.message);
      if (isAway) byId("live").textContent = "○ not live";
    }
    await Promise.race([refreshRequested, sleep(SHORTEST_PAUSE_MS).then(() => eventArrived), sleep(LONGEST_PAUSE_MS)]);
  }
}

async function listen(signal, onEvents) {
  while (!signal.aborted) {
    // The page's own requests report whatever breaks this one.
    await streamEvents(signal, onEvents).catch(() => {});
    await sleep(LONGEST_PAUSE_MS);
  }
}

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

byId("theme").addEventListener("click", () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
});
byId("log-out").addEventListener("click", () => showLogin());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input") || !byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
addEventListener("hashchange", showPage);
systemIsDark.addEventListener("change", applyTheme);
applyTheme();
showPage();
