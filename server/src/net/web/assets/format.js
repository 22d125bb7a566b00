import { html } from "./dom.js";

/** Each state has a sign of its own, so that none is told by colour alone. */
export const STATES = {
  failed: ["✕", "bad"],
  stalled: ["‖", "bad"],
  offline: ["↓", "bad"],
  degraded: ["!", "warn"],
  refused: ["⊘", "idle"],
  rebooting: ["↻", "busy"],
  booting: ["↑", "busy"],
  proving: ["=", "busy"],
  up: ["✓", "good"],
  off: ["○", "idle"],
  unseen: ["?", "idle"],
};

export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

export const stateBadge = (state) => badge(STATES[state][1], `${STATES[state][0]} ${state}`);

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function time(unixMs) {
  const date = new Date(unixMs);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
}

/** Three digits and an SI prefix. */
export function scaled(value, unit) {
  const step = Math.min(5, Math.max(0, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
  return `${Number((value / 1000 ** step).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][step]}${unit}`;
}

export const groupOf = (node) => (node.booted_group ? `${node.booted_group} → ${node.group}` : node.group);

export function causes(node) {
  const putOff = node.proof_put_off !== node.problem && node.proof_put_off && `proof put off: ${node.proof_put_off}`;
  const gone = node.state === "offline" && "its agent is gone; has it lost its power or its link?";
  return [gone, node.problem, node.stalled, ...node.warnings, putOff].filter(Boolean);
}
