import { getJson, postJson } from "../api.js";
import { h, scheduleRender } from "../components/dom.js";
import {
  formatCount,
  formatDuration,
  formatNumber,
  getRunName,
  isInProgress,
  shortenPath,
} from "../components/format.js";
import { renderIcon } from "../components/icons.js";
import { buildRunLink, buildStartLink } from "../components/route.js";
import {
  renderEmptyState,
  renderLoading,
  renderRelativeTime,
  renderStatusBadge,
} from "../components/widgets.js";
import { RECENT_RUN_COUNT, getSuccessDurations, renderJobTable } from "./job-table.js";
import { renderSkips, renderUndelivered } from "./notices.js";

const JOB_PAGE_SIZE = 50;
const INITIAL_RUN_LIMIT = 8;
const MAX_JOBS_WITHOUT_SEARCH = 10;
const MAX_ERROR_LENGTH = 400;
const PROJECT_CACHE_MS = 30_000; // each request makes the daemon scan the project directories
const WEEK_MS = 7 * 86_400_000;
const SORT_RANKS = {
  failed: 0,
  interrupted: 0,
  running: 1,
  cancelling: 1,
  waiting: 1,
  queued: 1,
  cancelled: 2,
};

const getSortRank = (run) => SORT_RANKS[run?.status] ?? 3;
const getTimeLabel = (run) => {
  if (run.finished) return "ended ";
  return run.attempt === 0 ? "queued " : "started ";
};
const getJobKey = (job) => `${job.project}/${job.name}`;

/** The home screen: unresolved runs, undelivered notifications, projects with their jobs, skips. */
export class OverviewScreen {
  refreshIntervalMs = 2000;
  #data = null;
  #recentRunsByJob = new Map();
  #projectCache = { fetchTime: 0 };
  #searchText = "";
  #runLimit = INITIAL_RUN_LIMIT;
  #jobLimit = JOB_PAGE_SIZE;

  constructor(actions) {
    this.actions = actions;
  }

  get title() {
    const unfinishedCount = this.#data?.runs.filter((run) => !isInProgress(run)).length;
    return unfinishedCount ? `(${unfinishedCount}) Overview` : "Overview";
  }

  get #matchingJobs() {
    return this.#data.jobs.filter((job) => this.#matchesSearch(getJobKey(job)));
  }

  async refresh() {
    const [jobs, unresolvedRuns, undelivered, skips] = await Promise.all([
      getJson("jobs"),
      getJson("runs", { unresolved: true, limit: 1000 }),
      getJson("notifications", { undelivered: true, limit: 10 }),
      getJson("skips", { limit: 5 }),
    ]);
    // No run will supersede that of a removed job or a one-off package, so those expire instead.
    const lastRunIds = new Set(jobs.map((job) => job.last_run?.id));
    const isRecent = (run) => Date.now() - Date.parse(run.finished ?? run.started) < WEEK_MS;
    const isOccurrence = (run) => ["file", "job", "signal"].includes(run.trigger);
    const runs = unresolvedRuns.filter(
      (run) => isInProgress(run) || lastRunIds.has(run.id) || isOccurrence(run) || isRecent(run),
    );
    jobs.sort((left, right) => getSortRank(left.last_run) - getSortRank(right.last_run));
    runs.sort((left, right) => getSortRank(left) - getSortRank(right));
    const projects = await this.#fetchProjects(jobs);
    this.#data = { jobs, runs, undelivered, skips, projects };
    scheduleRender();
    const visibleJobs = this.#matchingJobs.slice(0, this.#jobLimit);
    await Promise.all(visibleJobs.map((job) => this.#fetchRecentRuns(job)));
  }

  render() {
    if (!this.#data) return renderLoading("the jobs");
    const { runs, undelivered, skips, projects } = this.#data;
    if (!projects.length && !runs.length) {
      return renderEmptyState(
        "Nothing is deployed",
        "Run ",
        h("code", "packtrain deploy DIR"),
        " on this daemon’s state file.",
      );
    }
    return [
      h(".heading", h("h1", formatHeadline(runs, undelivered)), this.#renderSearchInput()),
      runs.length > 0 && this.#renderUnresolvedRuns(runs),
      undelivered.length > 0 && renderUndelivered(undelivered),
      h("div", this.#renderProjects()),
      skips.length > 0 && renderSkips(skips),
    ];
  }

  /** Returns the projects, from the cache unless it is old or the versions of `jobs` changed. */
  async #fetchProjects(jobs) {
    const versions = new Set(jobs.map((job) => `${job.project} ${job.version}`));
    const versionKey = [...versions].sort().join();
    const cache = this.#projectCache;
    const fetchTime = Date.now();
    const isExpired = fetchTime - cache.fetchTime > PROJECT_CACHE_MS;
    if (isExpired || versionKey !== cache.versionKey || !cache.projects.length) {
      this.#projectCache = { fetchTime, versionKey, projects: await getJson("projects") };
    }
    return this.#projectCache.projects;
  }

  /** Fetches the recent runs of `job` if its last run has changed. */
  async #fetchRecentRuns(job) {
    const lastRunKey = JSON.stringify(job.last_run);
    const cached = this.#recentRunsByJob.get(getJobKey(job));
    if (!job.last_run || cached?.lastRunKey === lastRunKey) return;
    const query = { project: job.project, job: job.name, limit: RECENT_RUN_COUNT };
    const runs = await getJson("runs", query);
    this.#recentRunsByJob.set(getJobKey(job), { lastRunKey, runs: runs.reverse() });
  }

  #getRecentRuns(job) {
    return this.#recentRunsByJob.get(getJobKey(job))?.runs ?? [];
  }

  #matchesSearch(name) {
    return name.toLowerCase().includes(this.#searchText);
  }

  #renderSearchInput() {
    if (this.#data.jobs.length <= MAX_JOBS_WITHOUT_SEARCH) return null;
    const oninput = ({ target }) => {
      this.#searchText = target.value.trim().toLowerCase();
      scheduleRender();
    };
    const label = "Find a job";
    return h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
  }

  #renderUnresolvedRuns(runs) {
    const showAllRuns = () => {
      this.#runLimit = Infinity;
      scheduleRender();
    };
    return h(
      "section.unresolved-runs",
      { "aria-label": "Failed and running runs" },
      runs.slice(0, this.#runLimit).map((run) => this.#renderRunCard(run)),
      runs.length > this.#runLimit &&
        renderMoreButton(`Show all ${formatNumber(runs.length)}`, showAllRuns),
    );
  }

  #renderRunCard(run) {
    const { id, status, error } = run;
    const href = buildRunLink(id);
    const recentRuns = this.#getRecentRuns({ project: run.project, name: run.job });
    const lastDuration = getSuccessDurations(recentRuns).at(-1);
    return h(
      "article.card",
      { key: id, "data-status": status },
      h(
        ".run-title",
        h("h2", h("a", { href }, getRunName(run)), renderStatusBadge(status)),
        h(
          "small",
          `${run.project} · `,
          getTimeLabel(run),
          renderRelativeTime(run.finished ?? run.started),
        ),
      ),
      h(
        ".run-description",
        status === "running" &&
          lastDuration &&
          h("p.note", `The last whole run took ${formatDuration(lastDuration)}.`),
        error && [
          h("code.clipped", shortenPath(error.path)),
          h("p", error.message.slice(0, MAX_ERROR_LENGTH)),
        ],
      ),
      h(".buttons", h("a.button", { href }, "Open"), this.actions.renderPrimaryButton(run)),
    );
  }

  #renderProjects() {
    const matchingJobs = this.#matchingJobs;
    const visibleJobs = matchingJobs.slice(0, this.#jobLimit);
    const jobsByProject = Map.groupBy(visibleJobs, (job) => job.project);
    const projectsWithJobs = new Set(this.#data.jobs.map((job) => job.project));
    const projects = this.#data.projects.filter(({ name }) => {
      if (projectsWithJobs.has(name)) return jobsByProject.has(name);
      return this.#matchesSearch(name);
    });
    const showMoreJobs = () => {
      this.#jobLimit += JOB_PAGE_SIZE;
      this.actions.refresh();
    };
    return [
      projects.map((project) => this.#renderProject(project, jobsByProject.get(project.name))),
      this.#searchText &&
        !projects.length &&
        renderEmptyState("No job has that name", "Try fewer letters."),
      matchingJobs.length > visibleJobs.length &&
        renderMoreButton(`Show more of ${formatCount(matchingJobs.length, "job")}`, showMoreJobs),
    ];
  }

  #renderProject(project, jobs) {
    const getRecentRuns = (job) => this.#getRecentRuns(job);
    const togglePause = (job) => this.#confirmTogglePause(job);
    const startButtons = project.packages.map((packageName) => {
      const href = buildStartLink({ project: project.name, package: packageName });
      return h("a.button", { href }, renderIcon("start"), packageName);
    });
    return h(
      "section",
      { key: project.name },
      renderProjectHeading(project),
      jobs && renderJobTable(jobs, getRecentRuns, togglePause),
      h(
        "details.packages",
        { open: !jobs },
        h("summary", "Start a package"),
        h(".buttons", startButtons),
      ),
    );
  }

  #confirmTogglePause({ project, name, paused }) {
    const confirmLabel = paused ? "Unpause" : "Pause";
    const explanation = paused
      ? "It starts again at its next firing. Those that were skipped are not made up."
      : "Its firings are skipped until you unpause it. A run that is going goes on.";
    this.actions.dialog.open({
      title: `${confirmLabel} ${name}?`,
      renderBody: () => h("p", explanation),
      confirmLabel,
      onConfirm: () =>
        postJson("jobs/pause", { project, job: name, paused: !paused }).then(this.actions.refresh),
    });
  }
}

function renderMoreButton(label, onclick) {
  return h("p.more", h("button", { onclick }, label));
}

function renderProjectHeading(project) {
  return h(
    "h2",
    project.name,
    h("span.tag", `version ${project.version}`),
    project.env && h("span.tag", project.env),
    h("span.note", "deployed ", renderRelativeTime(project.deployed)),
    project.has_undeployed_changes &&
      h(
        "span.badge",
        { "data-status": "interrupted" },
        renderIcon("interrupted"),
        "has changes that are not deployed",
      ),
  );
}

function formatHeadline(runs, undelivered) {
  if (!runs.length) return undelivered.length ? "No run needs you" : "Nothing needs you";
  const runsByStatus = Map.groupBy(runs, (run) => run.status);
  return [...runsByStatus]
    .map(([status, statusRuns]) => `${formatNumber(statusRuns.length)} ${status}`)
    .join(", ");
}
