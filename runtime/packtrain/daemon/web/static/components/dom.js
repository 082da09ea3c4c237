// A minimal virtual DOM. A render patches only what differs, which preserves focus, selections and
// scroll positions. Strings only ever become text nodes.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path", "circle"]);

/**
 * Creates a virtual node in hyperscript notation, such as `h("a.button", { href }, "Open")`.
 * Besides attributes and `on…` handlers, the props may have `style` (an object), `key` (the node's
 * identity among its siblings) and `afterRender` (called with the element after each render).
 */
export function h(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const hasProps = children[0]?.constructor === Object;
  const { key, afterRender, ...props } = hasProps ? children.shift() : {};
  props.class = joinClassNames(...classNames, props.class) || null;
  return new VirtualNode(tag || "div", props, children, key, afterRender);
}

/** Returns a `class` attribute with those of `classNames` that are truthy. */
export function joinClassNames(...classNames) {
  return classNames.filter(Boolean).join(" ");
}

class VirtualNode {
  constructor(tag, props, children, key, afterRender) {
    this.tag = tag;
    this.props = props;
    // An empty child keeps its index, so that a conditional child does not shift its siblings.
    this.children = children.flat(Infinity);
    this.key = key;
    this.afterRender = afterRender;
  }
}

/** For each element, the `props` and `childNodes` (by key) of its last render. */
const renderedState = new WeakMap();
let renderRoot = null;
let isRenderScheduled = false;

/** Renders the virtual nodes that `view()` returns into the element `root`. */
export function mountView(root, view) {
  root.replaceChildren();
  renderRoot = () => {
    const callbacks = [];
    patchElement(root, h("div", view()), callbacks);
    for (const callback of callbacks) callback();
  };
  renderRoot();
}

/** Renders the mounted view once, in the next animation frame. */
export function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  requestAnimationFrame(() => {
    isRenderScheduled = false;
    renderRoot();
  });
}

/** Makes `element` match `virtualNode`, and appends the `afterRender` calls to `callbacks`. */
function patchElement(element, virtualNode, callbacks) {
  const previous = renderedState.get(element) ?? { props: {}, childNodes: new Map() };
  const { props, children, afterRender } = virtualNode;
  for (const name in { ...previous.props, ...props }) {
    if (previous.props[name] !== props[name]) setProp(element, name, props[name]);
  }
  const childNodes = patchChildren(element, previous.childNodes, children, callbacks);
  renderedState.set(element, { props, childNodes });
  if (afterRender) callbacks.push(() => afterRender(element));
}

function patchChildren(element, previousNodes, children, callbacks) {
  const nodes = new Map();
  children.forEach((child, index) => {
    if (child === null || child === undefined || child === false || child === "") return;
    const key = child.key === undefined ? `${child.tag}#${index}` : `${child.tag}:${child.key}`;
    const node = previousNodes.get(key) ?? createNode(child);
    if (child instanceof VirtualNode) patchElement(node, child, callbacks);
    else if (node.data !== String(child)) node.data = child;
    nodes.set(key, node);
  });
  for (const [key, node] of previousNodes) {
    if (!nodes.has(key)) node.remove();
  }
  let nextNode = element.firstChild;
  for (const node of nodes.values()) {
    if (node === nextNode) nextNode = nextNode.nextSibling;
    else element.insertBefore(node, nextNode);
  }
  return nodes;
}

function createNode({ tag }) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS(SVG_NAMESPACE, tag);
  return document.createElement(tag);
}

function setProp(element, name, value) {
  if (name.startsWith("on")) element[name] = value;
  else if (name === "style") Object.assign(element.style, value);
  else if (value === null || value === undefined || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value);
}
