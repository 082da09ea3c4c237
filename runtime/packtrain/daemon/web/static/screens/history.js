import { getJson } from "../api.js";
import { h } from "../components/dom.js";
import {
  IN_PROGRESS_STATUSES,
  formatDuration,
  getFirstLine,
  getRunName,
  getSecondsBetween,
  shortenPath,
} from "../components/format.js";
import { renderIcon } from "../components/icons.js";
import { buildLinkWith, buildRunLink, buildStartLink } from "../components/route.js";
import {
  renderEmptyState,
  renderLoading,
  renderNavigation,
  renderStatusBadge,
  renderTable,
  renderTime,
} from "../components/widgets.js";

const PAGE_SIZE = 50;
const STATUSES = [
  ...IN_PROGRESS_STATUSES,
  "failed",
  "interrupted",
  "cancelled",
  "abandoned",
  "succeeded",
];
const COLUMNS = ["Run", "Status", "Started", "Took", "Trigger", "Cause"];

/** The list of runs, newest first, filtered by the route's query. */
export class HistoryScreen {
  refreshIntervalMs = 2000;
  #runs = null;

  constructor({ project, job, status, before }) {
    this.filter = { project, job, status, before };
    this.title = job ? `Runs of ${job}` : "Runs";
  }

  async refresh() {
    this.#runs = await getJson("runs", { ...this.filter, limit: PAGE_SIZE });
  }

  render() {
    const { project, job } = this.filter;
    const statusLinks = [undefined, ...STATUSES].map((status) => ({
      label: status ?? "all",
      href: buildLinkWith({ status, before: null }),
      isCurrent: status === this.filter.status,
    }));
    return [
      h(
        ".heading",
        h("div", project && h("p.overline", project), h("h1", this.title)),
        h(
          ".buttons",
          renderNavigation("segments", "Status", statusLinks),
          job && h("a.button", { href: buildStartLink(this.filter) }, renderIcon("start"), "Start"),
        ),
      ),
      renderRuns(this.#runs),
    ];
  }
}

function renderRuns(runs) {
  if (!runs) return renderLoading("the runs");
  if (!runs.length) {
    return renderEmptyState(
      "No such runs",
      "Choose another status, or start a run from the ",
      h("a", { href: "#/" }, "overview"),
      ".",
    );
  }
  const nextPageLink = buildLinkWith({ before: runs.at(-1).id });
  return [
    h(".history", renderTable(COLUMNS, runs.map(createRunRow))),
    runs.length === PAGE_SIZE && h("p.more", h("a.button", { href: nextPageLink }, "Older runs")),
  ];
}

function createRunRow(run) {
  const { id, error, finished, attempt } = run;
  const cells = [
    [
      h("a.name", { href: buildRunLink(id) }, getRunName(run)),
      h("small", run.project, " · ", h("code", id)),
    ],
    [renderStatusBadge(run.status), attempt > 1 && h("small", `attempt ${attempt}`)],
    renderTime(run.started),
    finished && formatDuration(getSecondsBetween(run.started, finished)),
    run.trigger,
    error && [
      h("span.clipped", getFirstLine(error.message)),
      h("small.clipped", shortenPath(error.path)),
    ],
  ];
  return { key: id, cells };
}
