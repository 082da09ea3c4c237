// The entry point of the HTML export: the run screen, on the data that `html_export.py` embeds.

import { h, mountView, scheduleRender } from "./components/dom.js";
import { formatCount, formatFullTime } from "./components/format.js";
import { getCurrentRoute } from "./components/route.js";
import { renderPageHeader } from "./components/widgets.js";
import { LOG_LEVELS } from "./run/log.js";
import { RunScreen } from "./run/screen.js";

const runData = JSON.parse(document.getElementById("data").textContent);

/** Applies the same filters to `line` as the daemon's log route does. */
function matchesFilter(line, { task, level, text, until }) {
  if (until && line.position > until) return false;
  if (LOG_LEVELS.indexOf(line.level) < LOG_LEVELS.indexOf(level)) return false;
  if (task && !isWithinTask(line.path, task)) return false;
  if (!text) return true;
  const searchableText = `${line.path} ${line.message} ${JSON.stringify(line.fields ?? "")}`;
  return searchableText.toLowerCase().includes(text.toLowerCase());
}

function isWithinTask(path, taskPath) {
  return path === taskPath || path.startsWith(`${taskPath}/`) || path.startsWith(`${taskPath}[`);
}

const dataSource = {
  getTime: () => Date.parse(runData.written),

  async getReport({ attempt, known }) {
    const { reports } = runData;
    const report = reports.find((report) => String(report.attempt) === attempt) ?? reports.at(-1);
    return report.stamp === known ? null : report;
  },

  async getLog({ offset, limit, ...filter }) {
    const lines = runData.lines.filter((line) => matchesFilter(line, filter));
    const start = offset < 0 ? Math.max(lines.length + offset, 0) : offset;
    return { total: lines.length, offset: start, lines: lines.slice(start, start + limit) };
  },
};

let screen;

async function handleNavigation() {
  const { attempt } = getCurrentRoute().query;
  if (!screen || screen.attempt !== attempt) screen = new RunScreen(dataSource, attempt);
  await screen.refresh();
  scheduleRender();
}

function renderPage() {
  const omittedCount = runData.lines_left_out;
  const note = h(
    "span.note",
    `Saved ${formatFullTime(runData.written)}.`,
    omittedCount > 0 && ` Its log lacks the first ${formatCount(omittedCount, "line")}.`,
  );
  return [renderPageHeader(note), h("main", screen.render())];
}

addEventListener("hashchange", handleNavigation);
addEventListener("resize", scheduleRender);
handleNavigation();
mountView(document.getElementById("app"), renderPage);
