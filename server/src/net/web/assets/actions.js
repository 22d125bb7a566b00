import { post, session } from "./api.js";
import { confirmed, html, notify } from "./dom.js";
import { count } from "./format.js";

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
  const question = `${verb} ${who(names)}?${stopsWork ? " Running work is lost." : ""}`;
  if (!names.length || ((stopsWork || names.length > 1) && !(await confirmed(question, verb)))) return;
  const waiting = names.values();
  const outcomes = new Map();
  const work = async () => {
    for (const name of waiting) {
      const outcome = await post(`nodes/${name}/${route}`).then(() => done, (error) => error.message);
      outcomes.set(outcome, [name, ...(outcomes.get(outcome) ?? [])]);
    }
  };
  await Promise.all(Array.from({ length: REQUESTS_AT_ONCE }, work));
  notify([...outcomes].map(([outcome, some]) => `${who(some)}: ${outcome}`).join("\n"));
}

/** `names` is asked at the moment of the click. */
export const nodeButtons = (names, hasOutlet = false) =>
  [...ACTIONS, ...(hasOutlet ? [CYCLE] : [])].map((action) => adminButton(action.verb, action.route, () => order(action, names())));
