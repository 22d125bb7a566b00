// Builds elements. Strings always become text, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) node.append(child);
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const table = (titles, rows) =>
  html("div", { class: "scroll" },
    html("table", {},
      html("thead", {}, html("tr", {}, titles.map((title) => html("th", { scope: "col" }, title)))),
      html("tbody", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))))));

export const nodeLink = (name) => html("a", { href: `#/nodes/${name}`, "data-key": name }, name);

/** Replaces what `container` holds only if that looks different, so that a selection of text lasts.
    The keyboard's focus returns to the element with the same `data-key`. */
export function update(container, ...children) {
  const fresh = html("div", {}, children);
  const before = [...container.childNodes];
  if (before.length === fresh.childNodes.length && before.every((node, place) => node.isEqualNode(fresh.childNodes[place]))) return;
  const key = container.contains(document.activeElement) && document.activeElement.dataset.key;
  container.replaceChildren(...fresh.childNodes);
  if (key) container.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

let noticeTimer;

export function notify(text) {
  const notice = document.getElementById("notice");
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), 15000);
}

export function confirmed(question, verb) {
  return new Promise((resolve) => {
    const answer = (label, value) => html("button", { type: "button", value, onclick: () => dialog.close(value) }, label);
    const onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    const dialog = html("dialog", { "aria-label": question, onclose },
      html("p", {}, question), html("div", { class: "row" }, answer("Cancel", "no"), answer(verb, "yes")));
    document.body.append(dialog);
    dialog.showModal();
  });
}
