// The fleet's page: counts by state, the map, and the nodes that need the operator.

import { nodeButtons } from "./actions.js";
import { get } from "./api.js";
import { html, nodeLink, table, update } from "./dom.js";
import { STATES, causes, count, groupOf, stateBadge, time } from "./format.js";

const ALL_NODES = 200000;
const ROWS = 50;
/** Up to this many nodes, the map has room for their names. */
const NAMED_CELLS = 48;
const TROUBLE = "failed,stalled,offline,degraded,refused";

function paint(cell, node, isRoomy) {
  const [sign, tone] = STATES[node.state];
  const label = `${node.name}: ${node.state}${node.stale ? `, needs ${node.stale}` : ""}`;
  if (cell.ariaLabel === label) return;
  Object.assign(cell, { ariaLabel: label, className: `${tone}${node.stale ? " stale" : ""}` });
  cell.textContent = isRoomy ? `${sign} ${node.name}` : sign;
}

/** Each group is one stop for the Tab key, and the arrows move within it. */
function moveFocus(event) {
  const cells = [...event.target.parentNode.children];
  const columns = getComputedStyle(event.target.parentNode).gridTemplateColumns.split(" ").length;
  const place = cells.indexOf(event.target);
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -place, End: cells.length - 1 - place };
  const next = cells[place + steps[event.key]];
  if (!next) return;
  event.preventDefault();
  event.target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

function makeMap() {
  const pointed = html("p", { id: "pointed", class: "faint" });
  const hint = "Point at a node, or move over the map with the arrow keys. An underlined node is stale.";
  const point = (event) => (pointed.textContent = event.target.ariaLabel ?? hint);
  const groups = html("div", { class: "map", onkeydown: moveFocus, onmouseover: point, onfocusin: point });
  const cells = new Map();
  let layout;
  function show(nodes) {
    const isRoomy = nodes.length <= NAMED_CELLS;
    const wanted = nodes.map((node) => `${node.group}/${node.name}`).join();
    // Making thousands of cells is slow, so that is done only when nodes come or go.
    if (wanted !== layout) {
      const focused = groups.contains(document.activeElement) && document.activeElement.dataset.key;
      const byGroup = new Map();
      cells.clear();
      for (const { name, group } of nodes) {
        if (!byGroup.has(group)) byGroup.set(group, []);
        cells.set(name, html("a", { href: `#/nodes/${name}`, "data-key": name, tabindex: byGroup.get(group).length ? -1 : 0 }));
        byGroup.get(group).push(cells.get(name));
      }
      const block = (group) => html("div", {},
        html("h2", {}, group, html("span", { class: "faint" }, ` · ${count(byGroup.get(group).length, "node")}`)),
        html("div", { class: "cells", role: "group", "aria-label": `Group ${group}` }, byGroup.get(group)));
      groups.replaceChildren(...[...byGroup.keys()].sort().map(block));
      groups.classList.toggle("roomy", isRoomy);
      pointed.textContent = nodes.length ? hint : "No node is here. Nodes appear as they ask to boot.";
      cells.get(focused)?.focus();
      layout = wanted;
    }
    for (const node of nodes) paint(cells.get(node.name), node, isRoomy);
  }
  return { element: html("section", { "aria-label": "Map" }, groups, pointed), show };
}

export function fleetPage(query, refreshSoon) {
  const filter = { search: "", group: "", state: "", stale: "", ...Object.fromEntries(query) };
  let rows = ROWS;
  let shown = [];
  function change(key, value) {
    filter[key] = value;
    rows = ROWS;
    history.replaceState(null, "", `#/?${new URLSearchParams(Object.entries(filter).filter(([, own]) => own))}`);
    refreshSoon();
  }
  const chip = (key, value, ...content) => html("button", {
    type: "button", class: "chip", "data-key": `${key}-${value}`, "aria-pressed": String(filter[key] === value),
    onclick: () => change(key, filter[key] === value ? "" : value),
  }, content);

  const title = html("h1");
  const chips = html("div", { class: "row" });
  const list = html("section");
  const map = makeMap();
  const search = html("input", {
    type: "search", id: "search", value: filter.search, "aria-label": "Search", "aria-keyshortcuts": "/",
    placeholder: "Name, rig[001-240], MAC, GPU or cause", oninput: () => change("search", search.value),
  });
  const group = html("select", { "aria-label": "Group", onchange: () => change("group", group.value) });
  const scope = html("span", { class: "end faint" });
  const buttons = nodeButtons(() => shown.map((node) => node.name));

  async function refresh() {
    const words = { [filter.search.includes("[") ? "nodes" : "search"]: filter.search.trim() };
    const narrowed = { ...words, group: filter.group, state: filter.state, stale: filter.stale };
    const isNarrowed = Object.values(narrowed).some(Boolean);
    const [all, matching, page] = await Promise.all([
      get("map", { limit: ALL_NODES }),
      isNarrowed && get("map", { ...narrowed, limit: ALL_NODES }),
      get("nodes", { ...(isNarrowed ? narrowed : { state: TROUBLE }), limit: rows }),
    ]);
    shown = (matching || all).items;
    const inGroup = all.items.filter((node) => !filter.group || node.group === filter.group);
    const tally = (fits) => inGroup.filter(fits).length;
    const states = Object.keys(STATES).map((state) => [state, tally((node) => node.state === state)]);
    const stale = tally((node) => node.stale);
    update(title, count(all.items.length, "node"));
    update(chips,
      states.filter(([state, number]) => number || filter.state === state).map(([state, number]) => chip("state", state, stateBadge(state), ` ${number}`)),
      Boolean(stale || filter.stale) && chip("stale", "true", html("u", { class: "badge" }, "stale"), ` ${stale}`));
    const names = [...new Set(all.items.map((node) => node.group))].sort();
    update(group, ["", ...names].map((name) => html("option", { value: name }, name || "All groups")));
    group.value = filter.group;
    update(scope, `For the ${count(shown.length, "node")} shown:`);
    map.show(shown);
    const row = (node) => [
      nodeLink(node.name), stateBadge(node.state), groupOf(node), node.address, node.release, node.stage,
      node.updated_ms && time(node.updated_ms), causes(node).join("; "),
    ];
    const more = () => {
      rows += 4 * ROWS;
      refreshSoon();
    };
    update(list, html("h2", {}, isNarrowed ? "Matching nodes" : "Needs attention"),
      page.items.length ? table(["Node", "State", "Group", "Address", "Release", "Stage", "Last news", "Cause"], page.items.map(row)) : html("p", {}, "None."),
      page.next && html("button", { type: "button", "data-key": "more", onclick: more }, "Show more"));
  }

  const elements = [html("div", { class: "row" }, title, chips), html("div", { class: "row" }, search, group, scope, buttons), map.element, list];
  return { title: "Fleet", elements, refresh, isConcerned: (event) => event.kind === "state" };
}
