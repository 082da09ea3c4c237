// The Log tab: the filters, the list of lines, and the full text of the selected line.

import { h, scheduleRender } from "../components/dom.js";
import {
  formatCount,
  formatFullTime,
  formatTimeOfDay,
  formatValue,
  shortenPath,
} from "../components/format.js";
import { buildLinkWith } from "../components/route.js";
import { VirtualList } from "../components/virtual-list.js";
import {
  renderEmptyState,
  renderIconButton,
  renderLoading,
  renderNavigation,
} from "../components/widgets.js";
import { LogCache } from "./log-cache.js";

export const LOG_LEVELS = ["debug", "info", "warning", "error"];
const BATCH_SIZE = 400;
const MAX_ROW_LENGTH = 400;
const MAX_TASK_OPTIONS = 300;
const SEARCH_DEBOUNCE_MS = 200;
const ANSI_COLOUR_CODE = /\x1b\[[0-9;]*m/g;

/** Returns the `message` of a line without colour codes, followed by its `fields`. */
export function formatLogLine({ message, fields = {} }) {
  const pairs = Object.entries(fields).map(([name, value]) => ` ${name}=${formatValue(value)}`);
  return message.replace(ANSI_COLOUR_CODE, "") + pairs.join("");
}

export class LogView {
  #logCache;
  #list = null;
  #selectedLine = null;
  #searchTimer = null;

  constructor(dataSource) {
    this.#logCache = new LogCache(dataSource, null, BATCH_SIZE);
  }

  /** Fetches the new lines of the attempt of `tree` that match the route's filters. */
  async refresh(tree, { task, level, text }) {
    const logCache = this.#logCache.withFilter({ task, level, text, until: tree.attempt.until });
    if (logCache !== this.#logCache) {
      this.#logCache = logCache;
      this.#selectedLine = null;
      this.#list = new VirtualList("Log", { followsEnd: true });
    }
    await logCache.refresh();
  }

  render(tree, { task, level = "debug", text }) {
    const { lineCount } = this.#logCache;
    return h(
      ".log",
      h(
        ".toolbar",
        renderLevelFilter(level),
        renderTaskFilter(tree, task),
        this.#renderSearchInput(text ?? ""),
        h("span.note", lineCount !== null && formatCount(lineCount, "line")),
      ),
      lineCount === null && renderLoading("the log"),
      lineCount === 0 &&
        renderEmptyState("No line matches", "Lower the level, or clear the search or the task."),
      lineCount > 0 && this.#list.render(lineCount, (start, end) => this.#renderRows(start, end)),
      this.#selectedLine && this.#renderSelectedLine(this.#selectedLine),
    );
  }

  #renderSearchInput(searchText) {
    const oninput = ({ target }) => {
      const applySearch = () => location.replace(buildLinkWith({ text: target.value }));
      clearTimeout(this.#searchTimer);
      this.#searchTimer = setTimeout(applySearch, SEARCH_DEBOUNCE_MS);
    };
    const afterRender = (input) => {
      if (input !== document.activeElement) input.value = searchText;
    };
    return h("input", {
      type: "search",
      placeholder: "Search",
      "aria-label": "Search the log",
      oninput,
      afterRender,
    });
  }

  #selectLine(line) {
    this.#selectedLine = line;
    scheduleRender();
  }

  #renderRows(start, end) {
    return this.#logCache.getLines(start, end).map((line, index) => {
      const key = start + index;
      if (!line) return h(".row.missing", { key }, "…");
      const props = {
        key,
        class: line.event && "event",
        "data-level": line.level,
        "aria-current": line.position === this.#selectedLine?.position,
        onclick: () => this.#selectLine(line),
      };
      return h(
        "button.row",
        props,
        h("span.time", formatTimeOfDay(line.time * 1000)),
        h("span.level", line.level),
        h("span.path", h("bdi", shortenPath(line.path))),
        h("span.message", formatLogLine(line).slice(0, MAX_ROW_LENGTH).replaceAll("\n", " ⏎ ")),
      );
    });
  }

  #renderSelectedLine(line) {
    const linkProps = { href: buildLinkWith({ task: line.path }), title: "Show only this task" };
    return h(
      ".selected-line",
      h(
        ".toolbar",
        h("a.clipped", linkProps, shortenPath(line.path)),
        h("span.note", formatFullTime(line.time * 1000)),
        renderIconButton("remove", "Close this line", () => this.#selectLine(null)),
      ),
      h("pre", { tabindex: 0 }, formatLogLine(line)),
    );
  }
}

function renderLevelFilter(currentLevel) {
  const links = LOG_LEVELS.map((level) => {
    const isCurrent = level === currentLevel;
    if (level === "debug") return { label: "all", href: buildLinkWith({ level: null }), isCurrent };
    return { label: level, href: buildLinkWith({ level }), isCurrent };
  });
  return renderNavigation("segments", "From this level up", links);
}

/** Lists only the first tasks. Any other is selected in the graph, the timeline or a log line. */
function renderTaskFilter(tree, selectedPath = "") {
  const taskPaths = tree.tasks.slice(1, MAX_TASK_OPTIONS).map((task) => task.path);
  const options = [...new Set(["", ...taskPaths, selectedPath])].map((path) =>
    h("option", { key: path, value: path }, path ? shortenPath(path) : "All tasks"),
  );
  const props = {
    "aria-label": "Task",
    onchange: ({ target }) => location.replace(buildLinkWith({ task: target.value })),
    afterRender: (select) => {
      if (select.value !== selectedPath) select.value = selectedPath;
    },
  };
  return h("select", props, options);
}
