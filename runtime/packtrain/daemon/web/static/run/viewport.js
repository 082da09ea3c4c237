import { h, scheduleRender } from "../components/dom.js";
import { renderIconButton } from "../components/widgets.js";

const MARGIN = 48;
const MIN_ZOOM = 0.1;
const MIN_INITIAL_ZOOM = 0.75;
const MAX_ZOOM = 1.5;
const ZOOM_STEP = 1.25;

/** The scrollable, zoomable area that contains the graph. */
export class Viewport {
  #zoom = null;
  #element = null;
  #revealedPath = null;

  /** Renders `figure` and `controls`. A change of `selectedPath` scrolls to the selected node. */
  render(figure, selectedPath, ...controls) {
    const afterRender = (element) => this.#updateScrollPosition(element, figure, selectedPath);
    return h(
      ".graph",
      h(
        ".canvas",
        { tabindex: 0, role: "group", "aria-label": "Graph", afterRender },
        h(".canvas-content", h("div", { style: { zoom: this.#zoom ?? 1 } }, figure.render())),
      ),
      controls,
      h(
        ".zoom",
        renderIconButton("plus", "Zoom in", () => this.#setZoom(this.#zoom * ZOOM_STEP)),
        renderIconButton("minus", "Zoom out", () => this.#setZoom(this.#zoom / ZOOM_STEP)),
        renderIconButton("fit", "Show all", () => this.#zoomToFit(figure)),
      ),
    );
  }

  #setZoom(zoom) {
    this.#zoom = clamp(zoom, MIN_ZOOM, MAX_ZOOM);
    this.#revealedPath = null;
    scheduleRender();
  }

  #zoomToFit(figure) {
    const horizontalZoom = (this.#element.clientWidth - MARGIN) / figure.width;
    const verticalZoom = (this.#element.clientHeight - MARGIN) / figure.height;
    this.#setZoom(Math.min(horizontalZoom, verticalZoom, 1));
  }

  #updateScrollPosition(element, figure, selectedPath) {
    if (this.#zoom === null) {
      this.#zoom = clamp((element.clientWidth - MARGIN) / figure.width, MIN_INITIAL_ZOOM, 1);
      scheduleRender();
      return;
    }
    const isNewElement = element !== this.#element;
    if (isNewElement) element.scrollLeft = (element.scrollWidth - element.clientWidth) / 2;
    if (isNewElement || selectedPath !== this.#revealedPath) scrollToSelectedNode(element);
    this.#element = element;
    this.#revealedPath = selectedPath;
  }
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** `scrollIntoView` would also scroll the page, and hide the cause at its top. */
function scrollToSelectedNode(canvas) {
  const node = canvas.querySelector(".selected");
  if (!node) return;
  const canvasRect = canvas.getBoundingClientRect();
  const nodeRect = node.getBoundingClientRect();
  const computeDistance = (start, end, size) => {
    if (nodeRect[start] >= canvasRect[start] && nodeRect[end] <= canvasRect[end]) return 0;
    const margin = Math.max((canvasRect[size] - nodeRect[size]) / 2, MARGIN / 2);
    return nodeRect[start] - canvasRect[start] - margin;
  };
  canvas.scrollBy(
    computeDistance("left", "right", "width"),
    computeDistance("top", "bottom", "height"),
  );
}
