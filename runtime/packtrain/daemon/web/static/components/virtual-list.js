import { h, scheduleRender } from "./dom.js";

const OVERSCAN_ROWS = 12;
const MAX_TRACK_HEIGHT = 10_000_000; // browsers truncate an element that is much taller

/** A scrolling list that renders only its visible rows. CSS sets `--row-height`. */
export class VirtualList {
  #element = null;
  #rowHeight = 24;
  #viewportHeight = 600;
  #lastScrollTop = 0;
  #isPinnedToEnd;
  #revealedKey = null;

  /** `label` is the accessible name. With `followsEnd`, it stays at its end as rows are added. */
  constructor(label, { followsEnd = false } = {}) {
    this.label = label;
    this.followsEnd = followsEnd;
    this.#isPinnedToEnd = followsEnd;
  }

  /**
   * Renders a list of `rowCount` rows, of which `renderRows(start, end)` renders a range.
   * `selection` (`key`, `index`) is scrolled into view when its key changes.
   */
  render(rowCount, renderRows, selection = null) {
    const rowHeight = this.#rowHeight;
    const viewportHeight = this.#viewportHeight;
    const contentHeight = rowCount * rowHeight;
    const trackHeight = Math.min(contentHeight, MAX_TRACK_HEIGHT);
    const maxScrollTop = Math.max(trackHeight - viewportHeight, 0);
    let scrollTop = maxScrollTop;
    if (!this.#isPinnedToEnd) scrollTop = Math.min(this.#element?.scrollTop ?? 0, maxScrollTop);
    // The scroll position is scaled up if the track is shorter than the content.
    const contentOffset =
      maxScrollTop && (scrollTop * (contentHeight - viewportHeight)) / maxScrollTop;
    const start = Math.max(Math.floor(contentOffset / rowHeight) - OVERSCAN_ROWS, 0);
    const end = Math.min(
      Math.ceil((contentOffset + viewportHeight) / rowHeight) + OVERSCAN_ROWS,
      rowCount,
    );
    const props = {
      tabindex: 0,
      role: "group",
      "aria-label": this.label,
      onscroll: ({ target }) => this.#handleScroll(target),
      afterRender: (element) => this.#updateScrollPosition(element, selection),
    };
    const top = `${scrollTop - contentOffset + start * rowHeight}px`;
    const rows = h(".rows", { style: { top } }, renderRows(start, end));
    return h(".scroller", props, h(".track", { style: { height: `${trackHeight}px` } }, rows));
  }

  #handleScroll({ scrollHeight, scrollTop, clientHeight }) {
    const isAtEnd = scrollHeight - scrollTop - clientHeight < 2;
    // Only scrolling up unpins the list. Rows that were added since the last event do not.
    const staysPinned = this.#isPinnedToEnd && scrollTop >= this.#lastScrollTop;
    this.#isPinnedToEnd = this.followsEnd && (isAtEnd || staysPinned);
    this.#lastScrollTop = scrollTop;
    scheduleRender();
  }

  #updateScrollPosition(element, selection) {
    const rowHeight = parseFloat(getComputedStyle(element).getPropertyValue("--row-height"));
    const viewportHeight = element.clientHeight;
    if (rowHeight !== this.#rowHeight || viewportHeight !== this.#viewportHeight) {
      this.#rowHeight = rowHeight;
      this.#viewportHeight = viewportHeight;
      scheduleRender();
      return;
    }
    if (this.#isPinnedToEnd) element.scrollTop = element.scrollHeight;
    if (selection && (element !== this.#element || selection.key !== this.#revealedKey)) {
      const rowOffset = selection.index * rowHeight - element.scrollTop;
      const isVisible = rowOffset >= 0 && rowOffset <= viewportHeight - rowHeight;
      if (!isVisible) element.scrollTop += rowOffset - viewportHeight / 2;
    }
    this.#element = element;
    this.#revealedKey = selection?.key;
  }
}
