import { post, session } from "./api.js";
import { confirmed, html, notify } from "./dom.js";
import { count, time } from "./format.js";

const REQUESTS_AT_ONCE = 6;

const ACTIONS = [
  { route: "wake", verb: "Wake", done: "queued for waking" },
  { route: "reboot", verb: "Reboot", done: "told to reboot", stopsWork: true },
  { route: "prove", verb: "Prove", done: "asked for a proof" },
];
const CYCLE = { route: "cycle", verb: "Cycle", done: "queued for cycling", stopsWork: true };

export function adminButton(label, key, act) {
  const onclick = () => act().catch((error) => notify(error.message));
  const title = !session.admin && "Your token is read-only";
  return html("button", { type: "button", "data-key": key, disabled: !session.admin, title, onclick }, label);
}

async function order({ route, verb, done, stopsWork }, names) {
  const who = (some) => (some.length === 1 ? some[0] : count(some.length, "node"));
  const question = `${verb} ${who(names)}?${stopsWork ? " The head waits for Slurm jobs to end. Other work is lost." : ""}`;
  const describe = ({ waits_for }) => (waits_for ? `the head waits for ${waits_for}` : done);
  if (!names.length || ((stopsWork || names.length > 1) && !(await confirmed(question, verb)))) return;
  const waiting = names.values();
  const outcomes = new Map();
  const work = async () => {
    for (const name of waiting) {
      const outcome = await post(`nodes/${name}/${route}`).then(describe, (error) => error.message);
      outcomes.set(outcome, [name, ...(outcomes.get(outcome) ?? [])]);
    }
  };
  await Promise.all(Array.from({ length: REQUESTS_AT_ONCE }, work));
  notify([...outcomes].map(([outcome, some]) => `${who(some)}: ${outcome}`).join("\n"));
}

/** `names` is asked at the moment of the click. */
export const nodeButtons = (names, hasOutlet = false) =>
  [...ACTIONS, ...(hasOutlet ? [CYCLE] : [])].map((action) => adminButton(action.verb, action.route, () => order(action, names())));

const ORDERS = { reboot: "Reboot", poweroff: "Power off", cycle: "Cycle" };

/** Shows an order that waits, with buttons to call it off and to skip the wait. */
export function waitingOrder({ name, action, ordered_ms, waits_for }) {
  const verb = `${ORDERS[action]} now`;
  const cancel = () => post(`nodes/${name}/cancel`).then(() => notify(`${name}: called off`));
  const hurry = async () => {
    if (await confirmed(`${ORDERS[action]} ${name} now? Its Slurm jobs are lost.`, verb)) await post(`nodes/${name}/${action}?now=true`);
  };
  return html("section", { class: "row", id: "order" },
    html("span", {}, `“${ORDERS[action]}” was ordered at ${time(ordered_ms)}, and waits for ${waits_for}.`),
    html("span", { class: "end row" }, adminButton("Call off", "cancel", cancel), adminButton(verb, "hurry", hurry)));
}
