// Elements from data. Strings only ever become text nodes, never markup.

function buildElement(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  return setChildren(node, children);
}

function createBuilders(create) {
  const builder = (_, tag) => (first, ...rest) =>
    first?.constructor === Object
      ? buildElement(create(tag), first, rest)
      : buildElement(create(tag), {}, [first, rest]);
  return new Proxy({}, { get: builder });
}

/** `html.p({class: "note"}, "text", child)`; the attributes may be left out. */
export const html = createBuilders((tag) => document.createElement(tag));
export const svg = createBuilders((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));

/** Replace a node's children. Lists are flattened; null and false are left out. */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Like `setChildren`, but the focus moves to the new element with the same `data-focus`. */
export function setChildrenKeepingFocus(node, ...children) {
  const focused = node.contains(document.activeElement) && document.activeElement;
  setChildren(node, children);
  if (!focused) return;
  const candidates = [...node.querySelectorAll("[data-focus]")];
  const replacement = candidates.find((each) => each.dataset.focus === focused.dataset.focus);
  (replacement ?? node.closest("[tabindex]")).focus({ preventScroll: true });
}

/** Wrap `render` so that unchanged arguments leave the page, and its text selection, untouched. */
export function skipUnchanged(render) {
  let previous;
  return (...data) => {
    const current = JSON.stringify(data);
    if (current !== previous) render(...data);
    previous = current;
  };
}

export function saveBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  html.a({ href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
