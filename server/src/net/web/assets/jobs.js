// Jobs, and the nodes that run them.

import { adminButton } from "./actions.js";
import { get, post } from "./api.js";
import { confirmed, html, nodeLink, table, update } from "./dom.js";
import { badge, count, time } from "./format.js";

const LOOKS = { running: ["↑", "busy"], waiting: ["…", "idle"], requeued: ["↻", "idle"], paused: ["‖", "warn"], done: ["✓", "good"], failed: ["✕", "bad"], cancelled: ["○", "idle"] };
const NODES_SHOWN = 200;
const QUEUE_SHOWN = 200;
const ENDED_SHOWN = 10;

function describeQueue({ jobs, warnings }) {
  const row = (job) => {
    const [sign, tone] = LOOKS[job.state];
    const cancel = async () => {
      if (await confirmed(`Cancel Slurm job ${job.number} of ${job.owner}?`, "Cancel the job")) await post(`slurm-jobs/${job.number}/cancel`);
    };
    const number = job.task == null ? job.number : `${job.number}_${job.task}`;
    return [
      `${job.kind === "slurm" ? "Slurm" : "Rigboot"} ${number}`, job.name, job.owner, badge(tone, `${sign} ${job.state}`),
      job.nodes, job.gpus > 0 && String(job.gpus), time(job.submitted_ms), job.detail,
      job.kind === "slurm" && job.ended_ms == null && adminButton("Cancel", `cancel-slurm-${job.number}`, cancel),
    ];
  };
  const inState = (state) => jobs.filter((job) => job.state === state).length.toLocaleString("en");
  const titles = ["Job", "Name", "Owner", "State", "Nodes", "GPUs", "Submitted", "Detail", "Action"];
  return [
    html("h3", {}, `${inState("running")} running, ${inState("waiting")} waiting`),
    warnings.map((text) => html("p", { class: "bad-text" }, text)),
    jobs.length > 0 ? table(titles, jobs.slice(0, QUEUE_SHOWN).map(row)) : html("p", { class: "faint" }, "There has been no job. “rigboot job submit” or “sbatch” starts one."),
    jobs.length > QUEUE_SHOWN && html("p", { class: "faint" }, `These are the first ${QUEUE_SHOWN}. “rigboot job list” shows more.`),
  ];
}

function describe(job) {
  const [sign, tone] = LOOKS[job.state];
  const isOpen = ["running", "paused"].includes(job.state);
  const cancel = async () => {
    if (await confirmed(`Cancel job ${job.number}? Running subtasks are lost.`, "Cancel the job")) await post(`jobs/${job.number}/cancel`);
  };
  const extra = job.work_seconds > 0 ? `, for ${Math.round((100 * job.extra_seconds) / job.work_seconds)}% more CPU time` : "";
  const progress = `${job.accepted} of ${count(job.subtasks, "subtask")} accepted. Checked by ${job.policies.join(", ")}${extra}.`;
  return html("section", {},
    html("div", { class: "row" },
      html("h3", {}, `Job ${job.number}: ${job.name}`), badge(tone, `${sign} ${job.state}`),
      html("span", { class: "faint" }, `submitted ${time(job.submitted_ms)} by ${job.owner ?? "root"}`),
      isOpen && html("span", { class: "end" }, adminButton("Cancel", `cancel-${job.number}`, cancel))),
    html("p", {}, progress),
    isOpen && html("progress", { max: job.subtasks, value: job.accepted, "aria-label": progress }),
    job.state === "paused" && html("p", {}, "Submitting it again resumes it."),
    job.state === "failed" && html("p", {}, "Submitting it again retries only what is missing."),
    [job.cause, ...job.warnings].filter(Boolean).map((text) => html("p", { class: "bad-text" }, text)),
    Object.entries(job.nodes).map(([name, tally]) => html("p", {}, "✕ Caught ", nodeLink(name), `: ${tally.caught}`)),
    job.log && html("pre", { tabindex: 0, "aria-label": "The failed command's output" }, job.log));
}

function describeNodes(members) {
  const pardon = (name) => adminButton("Pardon", `pardon-${name}`, () => post(`nodes/${name}/pardon`));
  const row = (node) => [
    nodeLink(node.name), node.reputation.toFixed(2), String(node.checks_passed), node.trusted ? "yes" : "no",
    node.hold ? [badge(node.sound ? "busy" : "bad", "‖ drained"), ` ${node.hold} `, node.caught && pardon(node.name)] : badge("good", "✓ takes jobs"),
  ];
  const shown = members.toSorted((a, b) => b.caught - a.caught || a.sound - b.sound || a.reputation - b.reputation).slice(0, NODES_SHOWN);
  return [
    html("h3", {}, `${members.filter((node) => !node.hold).length} of ${count(members.length, "node")} take jobs`),
    shown.length > 0 ? table(["Node", "Reputation", "Checks passed", "Trusted", "State"], shown.map(row)) : html("p", { class: "faint" }, "No node has the plugin “slurm”."),
    shown.length < members.length && html("p", { class: "faint" }, "These stand worst. “rigboot job nodes” lists all."),
  ];
}

export function jobsPage() {
  const queue = html("section");
  const list = html("div");
  const nodes = html("section");
  async function refresh() {
    const [listing, jobs, members] = await Promise.all([get("queue", { ended: ENDED_SHOWN }), get("jobs"), get("job-nodes")]);
    update(queue, describeQueue(listing));
    update(list, jobs.map(describe));
    update(nodes, describeNodes(members));
  }
  return { title: "Jobs", elements: [html("h1", {}, "Jobs"), queue, list, nodes], refresh, isConcerned: (event) => event.kind === "state" };
}
