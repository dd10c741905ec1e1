// Building and updating the page. Strings only ever become text nodes, never markup.

const HANDLERS = ["onclick", "onchange", "onsubmit"];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Make `parent` show `children`, touching only what differs, so that an update leaves the focus,
// a selection and the scroll position where they are.
export function show(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, [...h("div", {}, children).childNodes]);
  // An element loses the focus when it is moved.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

// A node with a `data-key` is only ever updated from a node with the same key, wherever that stands.
function patchChildren(parent, wanted) {
  const keys = new Set(wanted.map(keyOf));
  const kept = new Map();
  for (const node of [...parent.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(node))) kept.set(keyOf(node), node);
    else node.remove();
  }
  wanted.forEach((node, index) => {
    const here = parent.childNodes[index] ?? null;
    const current = keyOf(node) ? kept.get(keyOf(node)) : here && !keyOf(here) && here;
    if (current !== here || !here) parent.insertBefore(current || node, here);
    if (current && current.nodeName !== node.nodeName) current.replaceWith(node);
    else if (current) patch(current, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function patch(current, wanted) {
  if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== wanted.data) current.data = wanted.data;
    return;
  }
  // What the user has typed stays until the value that the view gives changes.
  if (current.nodeName === "INPUT" && current.defaultValue !== wanted.defaultValue) current.value = wanted.value;
  for (const name of current.getAttributeNames()) {
    // The user opens and closes a <details>, so an update leaves its `open` attribute alone.
    if (name !== "open" && !wanted.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (name !== "open" && current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  for (const name of HANDLERS) current[name] = wanted[name];
  const [before, chosen] = [current.querySelector(":scope > [selected]")?.value, wanted.value];
  patchChildren(current, [...wanted.childNodes]);
  // Once the user has chosen, a <select> ignores its options' attributes, as after the Back button.
  if (current.nodeName === "SELECT" && before !== chosen) current.value = chosen;
}
