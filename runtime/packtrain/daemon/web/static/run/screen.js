// The screen for one attempt of one run.
//
// Its data source has `getReport(query)`, `getLog(query)` and `getTime()`. `app.js` implements them
// with the HTTP API, and `standalone.js` with the data in an exported file. Only the former has
// `getRun()`, for a run that has not started.

import { h, scheduleRender } from "../components/dom.js";
import { getRunName, isInProgress, shortenPath } from "../components/format.js";
import { renderIcon } from "../components/icons.js";
import { buildLink, buildStartLink, getCurrentRoute } from "../components/route.js";
import { renderIconButton, renderLoading, renderNavigation } from "../components/widgets.js";
import { GraphView } from "./graph.js";
import { Inspector } from "./inspector.js";
import { LogView } from "./log.js";
import { renderCause, renderDetails, renderHeading } from "./summary.js";
import { TaskTree } from "./task-tree.js";
import { TimelineView } from "./timeline.js";
import { renderUnstartedRun } from "./unstarted.js";

const TABS = ["Graph", "Timeline", "Log", "Details"];
const NOT_STARTED_STATUS = 409;

export class RunScreen {
  #tree = null;
  #unstartedRun = null;
  #graphView = new GraphView();
  #timelineView = new TimelineView();
  #logView;
  #inspector;
  /** "done" or "redo" by task path, for the next resume. */
  #marks = new Map();

  /** `attempt` is undefined for the latest attempt. Without `actions`, the screen is read-only. */
  constructor(dataSource, attempt, actions = null) {
    this.dataSource = dataSource;
    this.attempt = attempt;
    this.actions = actions;
    this.#logView = new LogView(dataSource);
    this.#inspector = new Inspector(dataSource);
  }

  get title() {
    const run = this.#tree?.report.run ?? this.#unstartedRun;
    return run ? `${getRunName(run)} ${run.status}` : "Run";
  }

  get refreshIntervalMs() {
    return this.#tree?.attempt.status === "running" ? 500 : 2000;
  }

  get #currentTab() {
    const tabSegment = getCurrentRoute().path[2];
    return TABS.find((tab) => tab.toLowerCase() === tabSegment) ?? TABS[0];
  }

  get #selectedTask() {
    const tree = this.#tree;
    return tree.findTask(getCurrentRoute().query.task) ?? tree.causeTask ?? tree.root;
  }

  async refresh() {
    const query = { attempt: this.attempt, known: this.#tree?.report.stamp };
    let report;
    try {
      report = await this.dataSource.getReport(query);
    } catch (error) {
      if (error.status !== NOT_STARTED_STATUS) throw error;
      this.#unstartedRun = await this.dataSource.getRun();
      return;
    }
    if (report) this.#tree = new TaskTree(report, this.dataSource.getTime);
    scheduleRender();
    if (this.#currentTab === "Log")
      await this.#logView.refresh(this.#tree, getCurrentRoute().query);
    else await this.#inspector.refresh(this.#tree, this.#selectedTask);
  }

  render() {
    const tree = this.#tree;
    if (!tree && this.#unstartedRun) return renderUnstartedRun(this.#unstartedRun, this.actions);
    if (!tree) return renderLoading("the run");
    const { run } = tree.report;
    const isResumable =
      this.actions && tree.isLatestAttempt && run.version !== null && run.status !== "abandoned";
    const marks = isResumable && !isInProgress(run) ? this.#marks : null;
    return h(
      ".run",
      renderHeading(tree, this.#renderButtons(run)),
      renderCause(tree, (path) => this.#buildTabLink("Graph", path), isResumable),
      h(
        ".workspace.card",
        this.#renderTabs(),
        h(".panes", { key: this.#currentTab }, this.#renderTabContent(tree, marks)),
      ),
      marks?.size > 0 && renderMarkList(marks, this.actions.renderPrimaryButton(run, marks)),
    );
  }

  #buildTabLink(tab, taskPath = getCurrentRoute().query.task) {
    const path = `runs/${this.#tree.report.run.id}/${tab.toLowerCase()}`;
    return buildLink(path, { attempt: this.attempt, task: taskPath });
  }

  #renderTabs() {
    const links = TABS.map((tab) => ({
      label: tab,
      // The Log tab opens the unfiltered log. The inspector links to the log of one task.
      href: tab === "Log" ? this.#buildTabLink(tab, null) : this.#buildTabLink(tab),
      isCurrent: tab === this.#currentTab,
    }));
    return renderNavigation("tabs", "Views", links);
  }

  #renderButtons(run) {
    if (!this.actions || !this.#tree.isLatestAttempt) return null;
    const canStart = run.version !== null && !isInProgress(run);
    return [
      this.actions.renderAbandonButton(run),
      canStart && h("a.button", { href: buildStartLink(run) }, "Start afresh"),
      this.actions.renderPrimaryButton(run, this.#marks),
    ];
  }

  #renderTabContent(tree, marks) {
    const { query } = getCurrentRoute();
    const tab = this.#currentTab;
    if (tab === "Log") return this.#logView.render(tree, query);
    if (tab === "Details") return renderDetails(tree);
    const task = this.#selectedTask;
    const logLink = this.#buildTabLink("Log", task.parent ? task.path : null);
    const inspector = this.#inspector.render(tree, task, marks, logLink);
    if (tab === "Timeline") return [this.#timelineView.render(tree, task, query), inspector];
    const buildTimelineLink = (path) => this.#buildTabLink("Timeline", path);
    return [this.#graphView.render(tree, task, buildTimelineLink), inspector];
  }
}

function renderMarkList(marks, resumeButton) {
  const renderItem = ([path, mark]) => {
    const removeMark = () => {
      marks.delete(path);
      scheduleRender();
    };
    return h(
      "li",
      { key: path },
      renderIcon(mark === "done" ? "succeeded" : "restored"),
      h("code.clipped", shortenPath(path)),
      mark === "done" ? "counts as done" : "runs again",
      renderIconButton("remove", `Unmark ${path}`, removeMark),
    );
  };
  return h(
    ".marks",
    { role: "status" },
    h("strong", "When you resume"),
    h("ul", [...marks].map(renderItem)),
    resumeButton,
  );
}
