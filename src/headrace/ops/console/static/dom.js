// Making elements, and bringing a page up to date in place. A string is always text, never markup.

const EVENTS = ["onclick", "onchange", "onsubmit", "oninput"];

export const h = (tag, ...rest) => build((name) => document.createElement(name), tag, rest);
export const svg = (tag, ...rest) =>
  build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, rest);

// `tag` may carry classes, as in "p.note". Attributes, if there are any, come before the children.
function build(create, tag, rest) {
  const [name, ...classes] = tag.split(".");
  const element = create(name);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (EVENTS.includes(key)) element[key] = value;
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes.filter(Boolean));
  element.append(...nodes(rest));
  return element;
}

const nodes = (children) =>
  [children]
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(visible(child))));

// Characters that hide, reorder or break text are spelt out, so that a record or a diff reads as what it is.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/g;
const visible = (text) => String(text).replace(HIDDEN, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);

// Touches only what differs, so focus, a selection, scrolling and what was typed all stay.
// An element with a `data-key` is never reused for another key: a button keeps its meaning.
export function show(parent, children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const keyed = new Map([...parent.childNodes].filter(keyOf).map((old) => [keyOf(old), old]));
  wanted.forEach((next, at) => {
    const here = parent.childNodes[at] ?? null;
    const old = keyOf(next) ? keyed.get(keyOf(next)) : here && !keyOf(here) && here;
    if (old && old.nodeName === next.nodeName) {
      if (old !== here) bringForward(old, here);
      update(old, next);
    } else if (old === here && here) here.replaceWith(next);
    else parent.insertBefore(next, here);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

// Moving a node would take its focus away, so those before it move instead.
function bringForward(node, first) {
  const passed = [];
  for (let one = first; one && one !== node; one = one.nextSibling) passed.push(one);
  node.after(...passed);
}

function update(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const event of EVENTS) old[event] = next[event];
  show(old, [...next.childNodes]);
}
