// The Graph tab, in which containers, child packages and flows expand in place.

import { h, joinClassNames } from "../components/dom.js";
import { formatDuration, formatNumber } from "../components/format.js";
import { buildLinkWith } from "../components/route.js";
import { formatStatus, renderEmptyState, renderStatusIcon } from "../components/widgets.js";
import { createDiagram } from "./diagram.js";
import { ExpansionState } from "./expansion-state.js";
import { createFlowDiagram } from "./flow-diagram.js";
import { formatCondition, getPathFromRoot, isActive } from "./task-tree.js";
import { Viewport } from "./viewport.js";

const NODE_SIZE = { width: 208, height: 50 };
const NODE_PADDING = 14;
const TITLE_MARGIN = 4;
const MAX_DEPTH = 6;
// A container with more than `threshold` children shows only `visibleCount` of them.
const TASK_LIMIT = { threshold: 300, visibleCount: 23 };
const PASS_LIMIT = { threshold: 12, visibleCount: 8 };

export class GraphView {
  #expansion = new ExpansionState(isSmallSequence);
  #viewport = new Viewport();

  /** Renders `tree` around `selectedTask`. `buildTimelineLink(path)` links to a task's children. */
  render(tree, selectedTask, buildTimelineLink) {
    this.tree = tree;
    this.selectedTask = selectedTask;
    this.buildTimelineLink = buildTimelineLink;
    const visibleRoot = getPathFromRoot(selectedTask).at(-MAX_DEPTH) ?? tree.root;
    if (!visibleRoot.children.length) {
      return renderEmptyState("No task was reached", "The log may say why.");
    }
    this.#expansion.revealTask(selectedTask);
    const levelNavigation =
      visibleRoot.parent &&
      h(
        ".buttons.level-navigation",
        renderTaskButton(tree.root, "To the top"),
        renderTaskButton(visibleRoot, `Up from level ${formatNumber(visibleRoot.depth)}`),
      );
    const diagram = this.#createLevelDiagram(visibleRoot, MAX_DEPTH);
    return this.#viewport.render(diagram, selectedTask.path, levelNavigation);
  }

  #createLevelDiagram(container, remainingDepth) {
    const tasks = this.#selectVisibleChildren(container);
    const tasksByName = new Map(tasks.map((task) => [task.name, task]));
    const figuresByName = new Map(
      tasks.map((task) => [task.name, this.#createTaskFigure(task, remainingDepth - 1)]),
    );
    const edges = tasks.flatMap((task) =>
      task.after
        .filter((edge) => tasksByName.has(edge.task))
        .map((edge) => ({
          from: figuresByName.get(edge.task),
          to: figuresByName.get(task.name),
          label: formatCondition(edge),
          className: getEdgeClass(edge, tasksByName.get(edge.task), task),
        })),
    );
    const figures = [...figuresByName.values()];
    const hiddenCount = container.children.length - tasks.length;
    if (hiddenCount) figures.push(this.#createOverflowFigure(container, hiddenCount));
    return createDiagram(figures, edges);
  }

  #createOverflowFigure(container, hiddenCount) {
    const href = this.buildTimelineLink(container.path);
    const label = `${formatNumber(hiddenCount)} more in the timeline`;
    return { ...NODE_SIZE, render: (style) => h("a.overflow-link", { href, style }, label) };
  }

  /** In a large container, prefers the selection, failed or active tasks, neighbours, the first. */
  #selectVisibleChildren(container) {
    const { children } = container;
    const { threshold, visibleCount } = children[0].kind === "pass" ? PASS_LIMIT : TASK_LIMIT;
    if (children.length <= threshold) return children;
    let candidates = children.filter((task) => task.status === "failed" || isActive(task));
    const focusedTask = getPathFromRoot(this.selectedTask)[container.depth + 1];
    if (focusedTask?.parent === container) {
      const neighbours = children.filter(
        (task) => isPredecessor(task, focusedTask) || isPredecessor(focusedTask, task),
      );
      candidates = [focusedTask, ...candidates, ...neighbours];
    }
    const rankedTasks = new Set([...candidates, ...children.slice(0, visibleCount)]);
    const visibleTasks = new Set(rankedTasks.values().take(visibleCount));
    return children.filter((task) => visibleTasks.has(task));
  }

  #createTaskFigure(task, remainingDepth) {
    const isExpandable = remainingDepth > 0 && (task.children.length > 0 || "steps" in task);
    const isExpanded = isExpandable && this.#expansion.isExpanded(task);
    const diagrams = [];
    if (isExpanded && task.steps) diagrams.push(createFlowDiagram(task));
    if (isExpanded && task.children.length > 0) {
      diagrams.push(this.#createLevelDiagram(task, remainingDepth));
    }
    let { width, height } = NODE_SIZE;
    for (const diagram of diagrams) {
      width = Math.max(width, diagram.width + 2 * NODE_PADDING);
      height += diagram.height + NODE_PADDING + TITLE_MARGIN;
    }
    const props = {
      key: task.name,
      class: joinClassNames(isExpanded && "open", task === this.selectedTask && "selected"),
      "data-status": task.status,
    };
    const render = (style) =>
      h(
        ".node",
        { ...props, style },
        this.#renderTitle(task),
        isExpandable && this.#expansion.renderToggle(task),
        diagrams.map((diagram) => diagram.render()),
      );
    return { width, height, render };
  }

  #renderTitle(task) {
    const showsDuration = task.spans.length > 0 && (task.status === "succeeded" || isActive(task));
    const captionParts = [
      task.kind !== "pass" && !isActive(task) && task.kind,
      (task.status !== "succeeded" || !showsDuration) && formatStatus(task.status),
      showsDuration && formatDuration(this.tree.getRunSeconds(task)),
    ];
    return h(
      "a.title",
      {
        href: buildLinkWith({ task: task.path }),
        title: task.file ?? task.name,
        "aria-current": task === this.selectedTask,
      },
      renderStatusIcon(task.status),
      h("span.name", task.label),
      h("span.kind", captionParts.filter(Boolean).join(" · ")),
    );
  }
}

function isSmallSequence({ kind, depth, children, parent }) {
  return kind === "sequence" && depth <= 2 && parent.children.length + children.length <= 30;
}

function isPredecessor(task, successor) {
  return successor.after.some((edge) => edge.task === task.name);
}

function renderTaskButton(task, label) {
  return h("a.button", { href: buildLinkWith({ task: task.path }) }, label);
}

function getEdgeClass({ outcome }, predecessor, successor) {
  const wasReached = (task) => !["pending", "not_run", "invalid"].includes(task.status);
  const isFailureEdge = outcome === "failure";
  const isSatisfied =
    outcome === "completion" || isFailureEdge === (predecessor.status === "failed");
  const wasTraversed = isSatisfied && wasReached(predecessor) && wasReached(successor);
  return joinClassNames(isFailureEdge && "error-edge", wasTraversed && "traversed");
}
