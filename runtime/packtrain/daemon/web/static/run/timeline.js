// The Timeline tab: a Gantt chart of when each task waited and ran.

import { h } from "../components/dom.js";
import { formatDuration } from "../components/format.js";
import { renderIcon } from "../components/icons.js";
import { buildLinkWith } from "../components/route.js";
import { VirtualList } from "../components/virtual-list.js";
import {
  formatStatus,
  renderEmptyState,
  renderNavigation,
  renderStatusIcon,
} from "../components/widgets.js";
import { ExpansionState } from "./expansion-state.js";
import { isContainer } from "./task-tree.js";

const MAX_INDENT_LEVEL = 8;
const INDENT_WIDTH = 14;
const MAX_TICK_COUNT = 5;
const MIN_LABELLED_WAIT_FRACTION = 0.01; // of the attempt's duration
const TICK_INTERVALS_SECONDS = [
  ...[0.001, 0.01, 0.1].flatMap((unit) => [unit, 2 * unit, 5 * unit]),
  ...[1, 60].flatMap((unit) => [1, 2, 5, 10, 20, 30].map((factor) => factor * unit)),
  ...[1, 2, 5, 10, 20, 50].map((hours) => hours * 3600),
];

const isLoop = (task) => ["for", "foreach"].includes(task.kind);

export class TimelineView {
  #expansion = new ExpansionState((task) => !isLoop(task));
  #list = new VirtualList("Timeline");
  #rowCache = { inputs: [] };

  /** Renders `tree`, or its critical path if the route's `only` is "critical". */
  render(tree, selectedTask, { only }) {
    const isCriticalOnly = only === "critical";
    const expansion = this.#expansion;
    expansion.revealTask(selectedTask);
    const tasks = this.#getVisibleTasks(tree, isCriticalOnly);
    if (!tasks.length) return renderEmptyState("No task to show", "The log may say why.");
    const selection = { key: selectedTask.path, index: tasks.indexOf(selectedTask) };
    const totalSeconds = tree.durationSeconds || 1;
    const context = { tree, selectedTask, totalSeconds, expansion };
    const renderRows = (start, end) =>
      tasks.slice(start, end).map((task) => renderRow(task, context));
    return h(
      ".timeline",
      renderToolbar(isCriticalOnly),
      h(".axis", { "aria-hidden": "true" }, h(".lane", renderTicks(totalSeconds))),
      this.#list.render(tasks.length, renderRows, selection),
    );
  }

  #getVisibleTasks(tree, isCriticalOnly) {
    const inputs = [tree, isCriticalOnly, this.#expansion.version];
    if (inputs.some((input, index) => input !== this.#rowCache.inputs[index])) {
      const tasks = listVisibleTasks(tree.root, isCriticalOnly, this.#expansion);
      this.#rowCache = { inputs, tasks };
    }
    return this.#rowCache.tasks;
  }
}

/** Lists the descendants of `root` in pre-order, siblings by start time and unstarted ones last. */
function listVisibleTasks(root, isCriticalOnly, expansion) {
  const getStartTime = (task) => task.spans[0]?.[0] ?? Number.MAX_VALUE;
  const tasks = [];
  const stack = [root];
  while (stack.length) {
    const task = stack.pop();
    if (task !== root) tasks.push(task);
    if (!expansion.isExpanded(task)) continue;
    const children = task.children.filter((child) => child.critical || !isCriticalOnly);
    children.sort((left, right) => getStartTime(left) - getStartTime(right));
    for (const child of children.reverse()) stack.push(child);
  }
  return tasks;
}

const formatPercentage = (seconds, totalSeconds) => `${(100 * seconds) / totalSeconds}%`;

function renderToolbar(isCriticalOnly) {
  return h(
    ".toolbar",
    renderNavigation("segments", "Tasks", [
      { label: "all tasks", href: buildLinkWith({ only: null }), isCurrent: !isCriticalOnly },
      {
        label: "critical path",
        href: buildLinkWith({ only: "critical" }),
        isCurrent: isCriticalOnly,
      },
    ]),
    h(
      ".legend",
      h("span", h("i.waiting"), "waiting"),
      h("span", h("i.bar"), "running"),
      h("span", renderIcon("critical"), "critical path"),
    ),
  );
}

function renderTicks(totalSeconds) {
  const interval =
    TICK_INTERVALS_SECONDS.find((candidate) => totalSeconds / candidate <= MAX_TICK_COUNT) ??
    totalSeconds / MAX_TICK_COUNT;
  const tickCount = Math.floor(totalSeconds / interval) + 1;
  return Array.from({ length: tickCount }, (_, index) => {
    const seconds = index * interval;
    const style = { left: formatPercentage(seconds, totalSeconds) };
    return h("span", { style }, index ? formatDuration(seconds) : "0");
  });
}

function renderRow(task, { tree, selectedTask, totalSeconds, expansion }) {
  const isExpandedContainer = isContainer(task) && expansion.isExpanded(task);
  return h(
    ".row",
    { key: task.path, class: task.critical && "critical", "aria-current": task === selectedTask },
    renderTaskCell(task, expansion),
    renderLane(task, tree.getWaitSpans(task), totalSeconds, isExpandedContainer),
    renderDurationCell(task, tree, totalSeconds),
  );
}

function renderTaskCell(task, expansion) {
  const indentLevel = Math.min(task.depth - 1, MAX_INDENT_LEVEL);
  const criticalProps = { role: "img", "aria-label": "on the critical path" };
  return h(
    "span.task-cell",
    { style: { paddingLeft: `${indentLevel * INDENT_WIDTH}px` } },
    task.children.length ? expansion.renderToggle(task) : h("span.spacer"),
    renderStatusIcon(task.status),
    h("a.clipped", { href: buildLinkWith({ task: task.path }), title: task.name }, task.label),
    task.critical && h("span.status-icon", criticalProps, renderIcon("critical")),
  );
}

function renderDurationCell(task, tree, totalSeconds) {
  const runSeconds = tree.getRunSeconds(task);
  const waitSeconds = tree.getWaitSeconds(task);
  const hasDuration = task.spans.length > 0 && runSeconds !== undefined;
  const hasLongWait = waitSeconds > totalSeconds * MIN_LABELLED_WAIT_FRACTION;
  return h(
    "span.duration-cell",
    hasDuration ? formatDuration(runSeconds) : h("small", formatStatus(task.status)),
    hasLongWait && h("small.wait", ` +${formatDuration(waitSeconds)} wait`),
  );
}

function renderLane(task, waitSpans, totalSeconds, isExpandedContainer) {
  const getSpanStyle = ([start, end]) => ({
    left: formatPercentage(start, totalSeconds),
    width: formatPercentage((end ?? totalSeconds) - start, totalSeconds),
  });
  const renderBar = (span, index) => {
    const wasRetried = index < task.spans.length - 1 || task.status === "retrying";
    return h("i.bar", {
      class: isExpandedContainer && "container",
      style: getSpanStyle(span),
      "data-status": wasRetried ? "failed" : task.status,
    });
  };
  return h(
    "span.lane",
    waitSpans.map((span) => h("i.waiting", { style: getSpanStyle(span) })),
    task.spans.map(renderBar),
  );
}
