// The buttons that cancel, resume and abandon a run. Each asks for confirmation first.

import { getJson, postJson } from "./api.js";
import { ConfirmDialog } from "./components/dialog.js";
import { h, scheduleRender } from "./components/dom.js";
import { getRunName, isInProgress, shortenPath } from "./components/format.js";
import { renderIcon } from "./components/icons.js";
import { buildRunLink } from "./components/route.js";

export class RunActions {
  dialog = new ConfirmDialog();

  /** `refresh` reloads the current screen, and is called after each action. */
  constructor(refresh) {
    this.refresh = refresh;
  }

  /** Renders Cancel, Resume or nothing for `run`. `marks` maps task paths to "done" or "redo". */
  renderPrimaryButton(run, marks = new Map()) {
    if (run.status === "cancelling") return null;
    if (isInProgress(run)) {
      const onclick = () => this.#confirmCancel(run);
      return h("button", { onclick }, renderIcon("cancelled"), "Cancel");
    }
    const hasWork = run.status !== "succeeded" || getMarkedPaths(marks, "redo").length > 0;
    if (run.status === "abandoned" || run.version === null || !hasWork) return null;
    const onclick = () => this.#confirmResume(run, marks);
    return h("button.primary", { onclick }, renderIcon("start"), "Resume");
  }

  /** Renders Abandon if `run` is unfinished. */
  renderAbandonButton(run) {
    const isUnfinished = ["failed", "interrupted", "cancelled"].includes(run.status);
    return isUnfinished && h("button", { onclick: () => this.#confirmAbandon(run) }, "Abandon");
  }

  #confirmAbandon(run) {
    this.dialog.open({
      title: `Abandon ${getRunName(run)}?`,
      renderBody: () =>
        h(
          "p",
          "The run can never be resumed. Its committed writes remain, and the next run starts ",
          "from the beginning, so it may load the same input again.",
        ),
      confirmLabel: "Abandon the run",
      buttonClass: "danger",
      onConfirm: () => postJson(`runs/${run.id}/abandon`).then(this.refresh),
    });
  }

  #confirmCancel(run) {
    this.dialog.open({
      title: `Cancel ${getRunName(run)}?`,
      renderBody: () =>
        h("p", "Running tasks are stopped. What has finished is kept, and the run can be resumed."),
      confirmLabel: "Cancel the run",
      buttonClass: "danger",
      onConfirm: () => postJson(`runs/${run.id}/cancel`).then(this.refresh),
    });
  }

  #confirmResume(run, marks) {
    let project = null;
    getJson("projects").then(
      (projects) => {
        project = projects.find(({ name }) => name === run.project);
        scheduleRender();
      },
      () => {}, // the periodic refresh reports an unreachable daemon
    );
    this.dialog.open({
      title: `Resume ${getRunName(run)}?`,
      renderBody: (errorMessage) => renderResumeBody(project, marks, errorMessage),
      confirmLabel: "Resume",
      onConfirm: async (formData) => {
        await postJson(`runs/${run.id}/resume`, {
          done: getMarkedPaths(marks, "done"),
          redo: getMarkedPaths(marks, "redo"),
          force: formData.has("force"),
        });
        marks.clear();
        location.hash = buildRunLink(run.id);
        this.refresh();
      },
    });
  }
}

function getMarkedPaths(marks, mark) {
  return [...marks.keys()].filter((path) => marks.get(path) === mark);
}

function renderResumeBody(project, marks, errorMessage) {
  const forceCheckbox = h(
    "label.check",
    h("input", { type: "checkbox", name: "force" }),
    "Resume all the same (--force)",
  );
  return h(
    "div",
    h("p", "Finished tasks are kept. The rest run with the version that is deployed now."),
    project?.has_undeployed_changes &&
      h(
        ".marked",
        h("p.error-message", `Its folder has changes since version ${project.version}.`),
      ),
    renderPathList("Counted as done, without running:", getMarkedPaths(marks, "done")),
    renderPathList("Run again, with all that follows them:", getMarkedPaths(marks, "redo")),
    errorMessage?.includes("--force") && forceCheckbox,
  );
}

function renderPathList(title, paths) {
  const items = paths.map((path) => h("li", h("code", shortenPath(path))));
  return items.length > 0 && h(".marked", title, h("ul", items));
}
