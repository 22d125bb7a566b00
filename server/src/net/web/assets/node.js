// One node's page.

import { nodeButtons, waitingOrder } from "./actions.js";
import { get } from "./api.js";
import { cardDetails, cardRemarks } from "./cards.js";
import { html, table, update } from "./dom.js";
import { badge, causes, groupOf, scaled, stateBadge, time } from "./format.js";
import { plot } from "./plots.js";
import { nodeVolumes } from "./volumes.js";

const STAGES = ["dhcp", "loader", "kernel", "root", "plugins", "ready", "proved"];

function facts(node) {
  const all = {
    MAC: node.mac,
    Address: node.address,
    Group: groupOf(node),
    Identity: node.binding,
    Release: node.release && `${node.release}, ${node.root} root`,
    Stale: node.stale && `it needs “rigboot node ${node.stale}”`,
    "Last apply": node.unapplied,
    CPU: node.cpu,
    RAM: node.memory_bytes && scaled(node.memory_bytes, "B"),
    Link: node.nic_mbps && `${node.nic_mbps} Mbit/s`,
    Watchdog: node.wake_on_lan !== undefined && (node.watchdog ?? "none"),
    "Wake-on-LAN": node.wake_on_lan !== undefined && (node.wake_on_lan ? "armed" : "not armed"),
    Switch: [node.switch, node.relay_port].filter(Boolean).join(", port "),
    Outlet: node.outlet,
  };
  const given = Object.entries(all).filter(([, value]) => value);
  const worker = (own) => [own.unit, own.crash_looping ? badge("bad", `✕ crash-looping, ${own.state}`) : own.state, String(own.restarts)];
  return [
    html("h2", {}, "Machine"),
    html("dl", {}, given.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    node.workers.length > 0 && table(["Worker", "State", "Restarts"], node.workers.map(worker)),
  ];
}

function timeline(node) {
  if (!node.events.length) return [html("h2", {}, "Boot"), html("p", {}, "It has never asked to boot.")];
  const reached = STAGES.indexOf(node.stage);
  const began = node.events[0].at_ms;
  const stage = (name, place) => {
    const isStuck = place === reached + 1 && (node.problem || node.stalled);
    const [sign, tone] = place <= reached ? ["✓", "good"] : isStuck ? ["✕", "bad"] : ["·", "idle"];
    return html("li", { class: `badge ${tone}` }, `${sign} ${name}`);
  };
  const labels = (event) => ({ reached: event.stage, failed: html("span", { class: "bad-text" }, "✕ failed") });
  const row = (event) => [`${((event.at_ms - began) / 1000).toFixed(1)} s`, labels(event)[event.outcome], event.detail];
  return [
    html("h2", {}, "Boot", html("span", { class: "faint" }, ` · begun ${time(began)}`)),
    html("ol", { class: "stages" }, STAGES.map(stage)),
    table(["Time", "Stage", "Event"], node.events.map(row)),
  ];
}

const isOfMemory = (round) => round.memory_bytes != null;

function verdict(kind, round, isUnrated) {
  if (!round) return null;
  if (isUnrated) return badge("idle", `✓ ${kind}: correct, unrated`);
  const passed = round.verdict === "pass";
  return [badge(passed ? "good" : "bad", `${passed ? "✓" : "✕"} ${kind}: ${round.verdict}`), round.cause && html("span", {}, round.cause)];
}

function device(address, node, history) {
  const own = (entry) => entry.device === address;
  const gpu = node.gpus.find((card) => card.address === address);
  const attempts = history.proofs.filter(own);
  const readings = history.readings.filter(own);
  const latest = (ofMemory) => gpu?.[ofMemory ? "memory" : "product"] ?? node.proofs.findLast((round) => own(round) && isOfMemory(round) === ofMemory);
  const rounds = (ofMemory, key = "operations_per_second") => attempts.filter((round) => isOfMemory(round) === ofMemory).map((round) => ({
    at: round.at_ms, value: round[key], failure: round.verdict === "pass" ? null : `${round.verdict}: ${round.cause}`,
  }));
  const isSpace = address === "space";
  const model = isSpace ? "CPU and RAM" : gpu && `${gpu.model ?? gpu.vendor} (${gpu.id})`;
  const sensor = (key) => readings.map((reading) => ({ at: reading.at_ms, value: reading[key] }));
  const remarks = [...cardRemarks(gpu), gpu?.without_driver && `no driver took it${gpu.cause ? `: ${gpu.cause}` : ""}`, gpu?.warning];
  return html("div", { class: "device" },
    html("div", { class: "row" },
      html("h3", {}, address, model && html("span", { class: "faint" }, ` · ${model}`)),
      verdict("speed", latest(false), gpu?.unrated), verdict("memory", latest(true)),
      remarks.filter(Boolean).map((remark) => html("span", {}, badge("warn", "!"), ` ${remark}`))),
    gpu && cardDetails(gpu, history.cards.find((card) => card.address === address)),
    html("div", { class: "plots" },
      plot("Rate", isSpace ? "plots/s" : "op/s", rounds(false)),
      isSpace ? plot("RAM filled", "B", rounds(true, "memory_bytes")) : plot("Memory reads", "/s", rounds(true)),
      plot("Temperature", "°C", sensor("celsius")), plot("Power", "W", sensor("watts"))));
}

function makeLog(name, refreshSoon) {
  const lines = html("pre", { tabindex: 0, role: "region", "aria-label": "Log" });
  const labels = ["This boot", "The boot before", "Two boots before"];
  const boot = html("select", { "aria-label": "Boot", onchange: refreshSoon }, labels.map((label, value) => html("option", { value }, label)));
  let cursor = "";
  async function refresh(node) {
    [...boot.options].forEach((option, back) => (option.disabled = back > node.other_boots.length));
    const page = await get(`nodes/${name}/logs`, { previous: boot.value, after: cursor });
    const follows = lines.scrollTop + lines.clientHeight >= lines.scrollHeight - 20;
    // A cursor starts with its boot's number.
    if (parseInt(page.cursor) !== parseInt(cursor)) lines.replaceChildren();
    if (page.lines.length) lines.append(`${page.lines.join("\n")}\n`);
    if (follows) lines.scrollTop = lines.scrollHeight;
    cursor = page.cursor;
  }
  return { element: html("section", {}, html("div", { class: "row" }, html("h2", {}, "Log"), boot), lines), refresh };
}

export function nodePage(name, refreshSoon) {
  const top = html("div", { class: "row" });
  const cause = html("div");
  const order = html("div");
  const log = makeLog(name, refreshSoon);
  const [machine, boot, devices, volumes, next, earlier] = Array.from({ length: 6 }, () => html("section"));
  let mac;
  async function refresh() {
    const [node, history, orders] = await Promise.all([get(`nodes/${name}`), get(`nodes/${name}/history`), get("power-orders")]);
    const addresses = new Set([...node.gpus.map((gpu) => gpu.address), ...[...history.proofs, ...history.readings].map((entry) => entry.device)]);
    const other = (own) => [time(own.started_ms), own.release, own.stage, own.problem];
    mac = node.mac;
    update(top, html("h1", {}, node.name), stateBadge(node.state), html("span", { class: "end row" }, nodeButtons(() => [node.name], node.outlet)));
    update(cause, causes(node).length > 0 && html("div", { class: "cause", id: "cause" }, causes(node).map((text) => html("p", {}, text))));
    update(order, orders.filter((own) => own.mac === mac).map(waitingOrder));
    update(machine, facts(node));
    update(boot, timeline(node));
    update(devices, addresses.size > 0 && [html("h2", {}, "Devices"), [...addresses].map((address) => device(address, node, history))]);
    update(volumes, node.volumes.length > 0 && [html("h2", {}, "Volumes"), nodeVolumes(node.volumes)]);
    update(next, html("h2", {}, "Next boot"), html("ul", {}, node.next_boot.map((line) => html("li", {}, line))));
    update(earlier, html("h2", {}, "Other boots"),
      node.other_boots.length ? table(["Begun", "Release", "Stage", "Problem"], node.other_boots.map(other)) : html("p", {}, "None."));
    await log.refresh(node);
  }
  const side = (...sections) => html("div", { class: "columns" }, sections);
  return { title: name, elements: [top, cause, order, side(machine, boot), devices, volumes, log.element, side(next, earlier)], refresh, isConcerned: (event) => event.mac === mac };
}
