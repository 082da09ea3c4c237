// One level of the graph: figures and the arrows between them.
//
// A figure has a `width`, a `height` and `render(style)`, where `style` positions it.

import { h } from "../components/dom.js";
import { computeLayout } from "./layout.js";

const ROW_GAP = 30;
const LABELLED_ROW_GAP = 48;
const MAX_WIDTH = 740;
const ARROWHEAD_LENGTH = 6;

/**
 * Lays out `figures` and returns them as one figure. Each of `edges` has the figures `from` and
 * `to`, and may have a `label` and a `className`.
 */
export function createDiagram(figures, edges) {
  const rowGap = edges.some((edge) => edge.label) ? LABELLED_ROW_GAP : ROW_GAP;
  const size = computeLayout(figures, edges, { rowGap, maxWidth: Math.min(innerWidth, MAX_WIDTH) });
  const render = () =>
    h(
      ".diagram",
      { style: convertToPixels(size) },
      h("svg.edges", { ...size, "aria-hidden": "true" }, edges.map(renderArrow)),
      figures.map(renderFigure),
      edges.map(renderEdgeLabel),
    );
  return { ...size, render };
}

function convertToPixels(lengths) {
  const entries = Object.entries(lengths).map(([name, length]) => [
    name,
    `${Math.round(length)}px`,
  ]);
  return Object.fromEntries(entries);
}

function renderFigure({ x, y, width, height, render }) {
  return render(convertToPixels({ left: x, top: y, width, height }));
}

function renderArrow({ points, className }) {
  const [tipX, tipY] = points.at(-1);
  const linePoints = points.with(-1, [tipX, tipY - ARROWHEAD_LENGTH]);
  const curves = linePoints.slice(1).map(([toX, toY], index) => {
    const [fromX, fromY] = linePoints[index];
    const middleY = (fromY + toY) / 2;
    return `C${fromX} ${middleY} ${toX} ${middleY} ${toX} ${toY}`;
  });
  return [
    h("path.line", { class: className, d: `M${linePoints[0]}${curves.join("")}` }),
    h("path.head", { class: className, d: `M${tipX} ${tipY}l-4 ${-ARROWHEAD_LENGTH}h8z` }),
  ];
}

function renderEdgeLabel({ points, label, className }) {
  if (!label) return null;
  const [[fromX, fromY], [toX, toY]] = points.slice(-2);
  const left = (fromX + toX) / 2;
  const top = (fromY + toY - ARROWHEAD_LENGTH) / 2;
  const style = convertToPixels({ left, top });
  return h("span.label", { class: className, title: label, style }, label);
}
