import { scheduleRender } from "../components/dom.js";
import { renderIconButton } from "../components/widgets.js";
import { getPathFromRoot } from "./task-tree.js";

/** Which tasks are expanded. `isExpandedByDefault(task)` applies until a task is toggled. */
export class ExpansionState {
  /** Incremented on every change, so that a view can cache what it derives from this state. */
  version = 0;
  #overrides = new Map();
  #revealedPath = null;

  constructor(isExpandedByDefault) {
    this.isExpandedByDefault = isExpandedByDefault;
  }

  /** Expands `selectedTask` and its ancestors, once for each change of the selection. */
  revealTask(selectedTask) {
    if (this.#revealedPath === selectedTask.path) return;
    this.#revealedPath = selectedTask.path;
    for (const task of getPathFromRoot(selectedTask)) this.#setExpanded(task, true);
  }

  isExpanded(task) {
    return this.#overrides.get(task.path) ?? this.isExpandedByDefault(task);
  }

  /** Renders the button that expands or collapses `task`. */
  renderToggle(task) {
    const isExpanded = this.isExpanded(task);
    const onclick = () => {
      this.#setExpanded(task, !isExpanded);
      scheduleRender();
    };
    const props = { "aria-expanded": String(isExpanded) };
    if (isExpanded) return renderIconButton("close", `Close ${task.name}`, onclick, props);
    return renderIconButton("open", `Open ${task.name}`, onclick, props);
  }

  #setExpanded(task, isExpanded) {
    this.#overrides.set(task.path, isExpanded);
    this.version++;
  }
}
