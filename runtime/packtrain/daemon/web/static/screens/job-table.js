// The overview's table of the jobs of one project.

import { h } from "../components/dom.js";
import { formatDuration, formatShortTime, getSecondsBetween } from "../components/format.js";
import { renderIcon } from "../components/icons.js";
import { buildLink, buildRunLink, buildStartLink } from "../components/route.js";
import {
  renderRelativeTime,
  renderStatusBadge,
  renderTable,
  renderTime,
} from "../components/widgets.js";

export const RECENT_RUN_COUNT = 12;
const SPARKLINE = { width: 84, height: 24, margin: 3 };
const COLUMNS = ["Job", "Last run", "Recent runs", "Duration", "Next firing", ""];

/** Renders `jobs`. `getRecentRuns(job)` is oldest first, and a button calls `togglePause(job)`. */
export function renderJobTable(jobs, getRecentRuns, togglePause) {
  const rows = jobs.map((job) => {
    const recentRuns = getRecentRuns(job);
    const historyLink = buildLink("runs", { project: job.project, job: job.name });
    const cells = [
      [
        h("a.name", { href: historyLink }, job.name),
        h("small.clipped", job.description || job.package),
      ],
      renderLastRun(job.last_run),
      renderRecentRuns(recentRuns),
      renderSparkline(getSuccessDurations(recentRuns)),
      renderNextFireTime(job),
      renderJobButtons(job, togglePause),
    ];
    return { key: job.name, cells };
  });
  return h(".jobs", renderTable(COLUMNS, rows));
}

/** Returns the seconds of each successful run. A resumed run is omitted: it waited for a person. */
export function getSuccessDurations(runs) {
  return runs
    .filter((run) => run.status === "succeeded" && run.attempt === 1)
    .map((run) => getSecondsBetween(run.started, run.finished));
}

function renderLastRun(run) {
  if (!run) return h("span.note", "never");
  return [
    h("a", { href: buildRunLink(run.id) }, renderStatusBadge(run.status)),
    h("small", renderRelativeTime(run.started)),
  ];
}

function renderRecentRuns(runs) {
  const links = runs.map(({ id, status, started }) => {
    const title = `${status}, ${formatShortTime(started)}`;
    const props = {
      key: id,
      href: buildRunLink(id),
      tabindex: -1, // the job's name links to the same runs
      title,
      "data-status": status,
      "aria-label": title,
    };
    return h("a", props, renderIcon(status));
  });
  const placeholders = Array.from({ length: RECENT_RUN_COUNT - runs.length }, () => h("span"));
  return h(".recent-runs", placeholders, links);
}

function renderSparkline(durations) {
  if (!durations.length) return null;
  const { width, height, margin } = SPARKLINE;
  const maxDuration = Math.max(...durations, 0.001);
  const lastIndex = durations.length - 1;
  const points = durations.map((duration, index) => {
    const x = width - margin - ((lastIndex - index) * (width - 2 * margin)) / (lastIndex || 1);
    const y = height - margin - (duration / maxDuration) * (height - 2 * margin);
    return [x, y];
  });
  const [cx, cy] = points.at(-1);
  const linePath = `M${points.join("L")}`;
  const label = `Successful runs took ${durations.map(formatDuration).join(", ")}`;
  return h(
    ".trend",
    { title: label },
    h(
      "svg",
      { width, height, role: "img", "aria-label": label },
      h("path.area", { d: `${linePath}V${height}H${points[0][0]}z` }),
      h("path", { d: linePath }),
      h("circle", { cx, cy, r: 2.5 }),
    ),
    formatDuration(durations.at(-1)),
  );
}

function renderNextFireTime({ paused, on_hold: isOnHold, next_firing: fireTime }) {
  if (paused) return renderPauseBadge("paused");
  if (!fireTime) return h("span.note", "no schedule");
  if (isOnHold) return [renderPauseBadge("on hold"), h("small", "skipped until a run succeeds")];
  return [renderTime(fireTime), h("small", renderRelativeTime(fireTime))];
}

function renderPauseBadge(label) {
  return h("span.badge", { "data-status": "paused" }, renderIcon("pause"), label);
}

function renderJobButtons(job, togglePause) {
  const pauseLabel = job.paused ? "Unpause" : "Pause";
  const pauseProps = { "aria-label": `${pauseLabel} ${job.name}`, onclick: () => togglePause(job) };
  const href = buildStartLink({ project: job.project, job: job.name });
  return h(
    ".buttons",
    (job.next_firing || job.paused) && h("button", pauseProps, pauseLabel),
    h("a.button", { href, "aria-label": `Start ${job.name}` }, renderIcon("start"), "Start"),
  );
}
