// Releases, and the progress of rollouts.

import { adminButton } from "./actions.js";
import { get, post } from "./api.js";
import { confirmed, html, nodeLink, table, update } from "./dom.js";
import { badge, count, time } from "./format.js";

const LOOKS = { running: ["↑", "busy"], done: ["✓", "good"], rolling_back: ["↻", "warn"], rolled_back: ["✕", "bad"] };

function describe(rollout) {
  const [sign, tone] = LOOKS[rollout.state];
  const total = rollout.reached + rollout.waiting;
  const abort = async () => {
    const question = rollout.by_operator ? "Stop the rollback, and reboot no more nodes?" : `Stop the rollout, and reboot ${count(rollout.reached, "node")} back?`;
    if (await confirmed(question, "Abort")) await post(`rollouts/${rollout.number}/abort`);
  };
  const canAbort = rollout.by_operator ? !rollout.ended_ms : rollout.state === "running";
  const progress = `Wave ${rollout.wave}: ${rollout.passed} of ${count(total, "node")} passed.`;
  const row = (node) => [nodeLink(node.name), `${node.wave}${node.canary ? ", canary" : ""}`, node.step, node.note];
  return html("section", {},
    html("div", { class: "row" },
      html("h3", {}, `Release ${rollout.release} to group ${rollout.group}`), badge(tone, `${sign} ${rollout.state.replace("_", " ")}`),
      html("span", { class: "faint" }, `begun ${time(rollout.started_ms)}${rollout.ended_ms ? `, ended ${time(rollout.ended_ms)}` : ""}`),
      canAbort && html("span", { class: "end" }, adminButton("Abort", "abort", abort))),
    rollout.cause ? html("p", { class: "bad-text" }, rollout.cause) : html("p", {}, progress),
    rollout.by_operator && html("p", {}, `${rollout.returned} of ${count(total, "node")} returned.`),
    rollout.state === "running" && html("progress", { max: total, value: rollout.passed, "aria-label": progress }),
    rollout.nodes.length > 0 && table(["Node", "Wave", "Step", "Why"], rollout.nodes.map(row)));
}

export function releasesPage() {
  const list = html("section");
  const latest = html("div");
  const older = html("div", { class: "columns" });
  async function refresh() {
    const [releases, [last, ...before]] = await Promise.all([get("releases"), get("rollouts")]);
    const plugin = ({ name, groups }) => [name, groups.join(",")].filter(Boolean).join("@");
    const row = (release) => [
      String(release.number), release.current_for.map((group) => [badge("good", group), " "]), release.previous_for.join(", "),
      release.image, release.kernel_release, time(release.created_ms),
      [release.plugins.map(plugin).join(", "), release.note && html("span", { class: "faint" }, ` · ${release.note}`)],
    ];
    update(latest, last ? describe(last) : html("p", { class: "faint" }, "There has been no rollout. “rigboot release rollout” starts one."));
    update(list, table(["Release", "Current for", "Previous for", "Image", "Kernel", "Made", "Plugins and note"], releases.reverse().map(row)));
    update(older, before.map(describe));
  }
  return { title: "Releases", elements: [html("h1", {}, "Releases"), latest, list, older], refresh, isConcerned: (event) => event.kind !== "power" };
}
