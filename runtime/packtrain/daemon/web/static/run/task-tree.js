// The tree of tasks in one attempt, built from the flat list in its report.

import { getSecondsBetween, isInProgress } from "../components/format.js";

export const isActive = (task) => ["running", "retrying", "waiting"].includes(task.status);

/** A task's handlers are among its children, but do not make it a container. */
export const isContainer = (task) => task.children.some((child) => child.kind !== "handler");

export class TaskTree {
  /** Every task in pre-order, starting with the root package. */
  tasks = [];
  #tasksByPath = new Map();

  /** `getTime()` returns the current time in milliseconds, which ends the spans of active tasks. */
  constructor(report, getTime) {
    this.report = report;
    this.getTime = getTime;
    this.attempt = report.attempts.find((attempt) => attempt.number === report.attempt);
    this.isLatestAttempt = this.attempt === report.attempts.at(-1);
    const scopes = [];
    for (const entry of report.tasks) scopes.push(this.#addEntry(entry, scopes[entry.parent]));
    this.root = this.tasks[0];
    this.causeTask = this.attempt.error && this.findTask(this.attempt.error.path);
    this.#markInvalidTasks(report.problems);
    const descendants = this.tasks.slice(1);
    this.failedTasks = descendants.filter((task) => task.error);
    this.activeTasks = descendants.filter((task) => isActive(task) && !isContainer(task));
    for (const task of descendants.toReversed()) addStatusCountsToParent(task);
  }

  /** The seconds from the start of the attempt to its end, or to now. */
  get durationSeconds() {
    const { started, finished } = this.attempt;
    if (finished || !isInProgress(this.attempt)) return this.report.length;
    return Math.max(this.report.length, getSecondsBetween(started, this.getTime()));
  }

  /** Returns the task at `path`, or its nearest ancestor: validation paths omit loop passes. */
  findTask(path) {
    while (path && !this.#tasksByPath.has(path)) {
      path = path.slice(0, Math.max(path.lastIndexOf("/"), 0));
    }
    return this.#tasksByPath.get(path);
  }

  /** Returns the seconds that `task` ran in this or an earlier attempt, or else undefined. */
  getRunSeconds(task) {
    if (task.status === "interrupted") return undefined;
    if (!task.spans.length) return task.duration;
    return task.spans.reduce((sum, [start, end]) => sum + (end ?? this.durationSeconds) - start, 0);
  }

  /** Returns the `[start, end]` intervals in which `task` waited for a slot or a retry. */
  getWaitSpans(task) {
    const waitSpans = task.spans.map(([start], index) => {
      const previousEnd = task.spans[index - 1]?.[1] ?? task.ready ?? 0;
      return [previousEnd, start];
    });
    if (task.status === "retrying") waitSpans.push([task.spans.at(-1)[1], this.durationSeconds]);
    return waitSpans;
  }

  getWaitSeconds(task) {
    return this.getWaitSpans(task).reduce((sum, [start, end]) => sum + end - start, 0);
  }

  /**
   * Adds the report's `entry`, and returns the scope (`task`, `path`) of its children.
   * A child package is merged into the task that calls it.
   */
  #addEntry(entry, parentScope) {
    const separator = entry.kind === "pass" ? "" : "/";
    const path = parentScope ? parentScope.path + separator + entry.name : entry.name;
    const parent = parentScope?.task;
    let task;
    if (entry.kind === "child") {
      task = parent;
      task.childPackageName = entry.name;
      task.error ??= entry.error;
      task.description ??= entry.description;
    } else {
      task = createTask(entry, path, parent);
      parent?.children.push(task);
      this.tasks.push(task);
    }
    this.#tasksByPath.set(path, task);
    return { task, path };
  }

  #markInvalidTasks(problems) {
    for (const { severity, path, message } of problems) {
      if (severity !== "error") continue;
      const task = this.findTask(path);
      if (task?.status === "not_run") {
        task.status = "invalid";
        task.error = { message };
      }
    }
  }
}

function createTask(entry, path, parent) {
  let name = entry.name;
  let label = name;
  if (entry.kind === "pass") {
    const passNumber = entry.name.slice(1, -1);
    name = `pass ${passNumber}`;
    label = entry.file ? `${passNumber}. ${entry.file.split(/[/\\]/).at(-1)}` : name;
  }
  return {
    after: [],
    spans: [],
    counts: {},
    ...entry,
    name,
    label,
    path,
    parent,
    depth: parent ? parent.depth + 1 : 0,
    children: [],
    statusCounts: {},
  };
}

/** `statusCounts` counts, by status, the descendants that are not containers. */
function addStatusCountsToParent(task) {
  const entries = Object.entries(task.statusCounts);
  if (!isContainer(task)) entries.push([task.status, 1]);
  const { statusCounts } = task.parent;
  for (const [status, count] of entries) statusCounts[status] = (statusCounts[status] ?? 0) + count;
}

/** Returns the root package, the other ancestors of `task`, and `task` itself, in that order. */
export function getPathFromRoot(task) {
  const tasks = [];
  for (let current = task; current; current = current.parent) tasks.push(current);
  return tasks.reverse();
}

/** Formats an edge as in "on failure, if @rows > 0". An unconditional edge returns "". */
export function formatCondition({ outcome, when, or_when: orWhen }) {
  const clauses = [outcome && `on ${outcome}`, when && `if ${when}`, orWhen && `or if ${orWhen}`];
  return clauses.filter(Boolean).join(", ");
}

export function formatKind(task) {
  if (task.childPackageName) return `package ${task.childPackageName}`;
  return task.parent ? task.kind : "package";
}
