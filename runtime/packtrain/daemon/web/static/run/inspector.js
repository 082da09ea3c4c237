// The panel beside the graph or the timeline, with the details of the selected task.

import { h, scheduleRender } from "../components/dom.js";
import {
  formatDuration,
  formatNumber,
  formatTimeOfDay,
  shortenPath,
} from "../components/format.js";
import { buildLinkWith } from "../components/route.js";
import {
  formatStatus,
  renderProperties,
  renderStatusBadge,
  renderStatusIcon,
} from "../components/widgets.js";
import { LogCache } from "./log-cache.js";
import { formatLogLine } from "./log.js";
import { formatCondition, formatKind, isContainer } from "./task-tree.js";

const TAIL_LINE_COUNT = 6;
const MAX_LINE_LENGTH = 300;
const MAX_TASK_LINKS = 8;
const MAX_PREDECESSORS = 20;

export class Inspector {
  #logCache;

  constructor(dataSource) {
    this.#logCache = new LogCache(dataSource, null, TAIL_LINE_COUNT);
  }

  /** Fetches the last log lines of `task` in the attempt of `tree`. */
  refresh(tree, task) {
    const filter = { task: task.parent && task.path, until: tree.attempt.until };
    this.#logCache = this.#logCache.withFilter(filter);
    return this.#logCache.refresh();
  }

  /** `marks` is null if the page cannot resume the run. `logLink` opens the log of `task`. */
  render(tree, task, marks, logLink) {
    const { parent } = task;
    const parentLink =
      parent && h("a", { href: buildLinkWith({ task: parent.path }) }, shortenPath(parent.path));
    return h(
      "aside.inspector",
      { "aria-label": "Selected task" },
      h("p.overline", formatKind(task), parentLink && [" in ", parentLink]),
      h("h2", task.name, renderStatusBadge(task.status)),
      task.description && h("p.note", task.description),
      task.error && task !== tree.causeTask && renderFailure(task.error),
      renderTaskProperties(tree, task),
      marks && parent && renderMarkButtons(task, marks),
      isContainer(task) && renderContainerSummary(tree, task),
      renderCounts(task),
      h("h3", "Last lines", h("a", { href: logLink }, "Open its log")),
      this.#renderLogTail(task),
    );
  }

  #renderLogTail(task) {
    const { lineCount } = this.#logCache;
    if (lineCount === null) return h("p.note", "Loading…");
    if (lineCount === 0) return h("p.note", "It has logged nothing.");
    const start = Math.max(lineCount - TAIL_LINE_COUNT, 0);
    const lines = this.#logCache.getLines(start, lineCount).filter(Boolean);
    const items = lines.map((line) => renderTailLine(line, task));
    return h("ol.log-tail", items);
  }
}

/** Renders the `message` of an error, and its `traceback` collapsed. */
export function renderFailure({ message, traceback }) {
  return h(
    ".failure",
    h("pre.message", message),
    traceback && h("details", h("summary", "Traceback"), h("pre", { tabindex: 0 }, traceback)),
  );
}

function renderTailLine(line, task) {
  return h(
    "li",
    { "data-level": line.level },
    h("span.time", formatTimeOfDay(line.time * 1000)),
    h(
      "span.message",
      line.path !== task.path && h("span.path", `${line.path.split("/").at(-1)}: `),
      formatLogLine(line).slice(0, MAX_LINE_LENGTH),
    ),
  );
}

function renderTaskProperties(tree, task) {
  const runSeconds = tree.getRunSeconds(task);
  const waitSeconds = tree.getWaitSeconds(task);
  const hasStarted = task.spans.length > 0;
  const startTime = hasStarted && Date.parse(tree.attempt.started) + task.spans[0][0] * 1000;
  return renderProperties([
    ["File", task.file],
    ["Started", hasStarted && formatTimeOfDay(startTime)],
    [
      "Ran for",
      runSeconds !== undefined && [
        formatDuration(runSeconds),
        !hasStarted && ", in an earlier attempt",
      ],
    ],
    ["Waited", waitSeconds >= 0.0005 && formatDuration(waitSeconds)],
    ["Tries", task.spans.length > 1 && task.spans.length],
    ["After", formatPredecessors(task)],
    ["Note", task.marked_done && "Someone marked it done."],
    ["Note", task.absorbed && "Its failure was allowed, so a resume does not run it again."],
  ]);
}

function formatPredecessors({ after: edges }) {
  const labels = edges
    .slice(0, MAX_PREDECESSORS)
    .map((edge) => `${edge.task} ${formatCondition(edge)}`.trim());
  if (edges.length > MAX_PREDECESSORS) labels.push("…");
  return labels.join("; ");
}

function renderCounts({ counts, steps }) {
  const entries = Object.entries(counts).map(([name, count]) => [name, formatNumber(count)]);
  if (!entries.length) return null;
  return h("div", h("h3", steps ? "Rows" : "Counts"), renderProperties(entries));
}

function renderMarkButtons({ path, status }, marks) {
  const renderButton = (mark, label) => {
    const isPressed = marks.get(path) === mark;
    const onclick = () => {
      if (isPressed) marks.delete(path);
      else marks.set(path, mark);
      scheduleRender();
    };
    return h("button", { "aria-pressed": String(isPressed), onclick }, label);
  };
  const isDone = ["succeeded", "restored", "disabled"].includes(status);
  const wasReached = !["not_run", "invalid"].includes(status);
  return h(
    ".buttons",
    !isDone && renderButton("done", "Mark done"),
    wasReached && renderButton("redo", "Mark to redo"),
  );
}

function renderContainerSummary(tree, task) {
  const statusCounts = Object.entries(task.statusCounts).sort();
  const barSegments = statusCounts.map(([status, count]) =>
    h("i", { "data-status": status, style: { flexGrow: count } }),
  );
  const countItems = statusCounts.map(([status, count]) =>
    h("li", renderStatusIcon(status), `${formatNumber(count)} ${formatStatus(status)}`),
  );
  const isRoot = !task.parent;
  return [
    h("div", h("h3", "Tasks"), h(".status-bar", barSegments), h("ul.status-counts", countItems)),
    isRoot && renderTaskLinks("Running now", tree.activeTasks),
    isRoot && renderTaskLinks("Failures", tree.failedTasks),
  ];
}

function renderTaskLinks(title, tasks) {
  const items = tasks.slice(0, MAX_TASK_LINKS).map(({ path, status }) => {
    const link = h("a.clipped", { href: buildLinkWith({ task: path }) }, shortenPath(path));
    return h("li", renderStatusIcon(status), link);
  });
  return items.length > 0 && h("div", h("h3", title), h("ul.task-links", items));
}
