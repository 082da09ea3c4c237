// The parts of the run screen that describe the entire run: heading, first cause and Details tab.

import { h } from "../components/dom.js";
import {
  formatDuration,
  formatFullTime,
  formatValue,
  getFirstLine,
  getRunName,
  getSecondsBetween,
  isInProgress,
  shortenPath,
} from "../components/format.js";
import { buildLinkWith } from "../components/route.js";
import {
  renderNavigation,
  renderProperties,
  renderSection,
  renderStatusBadge,
  renderStatusIcon,
  renderTable,
  renderTime,
} from "../components/widgets.js";
import { renderFailure } from "./inspector.js";

const PROJECT_PREFIX = "$Project::";
const MAX_ATTEMPT_LINKS = 5;
const MAX_PROBLEMS = 50;
const ATTEMPT_COLUMNS = ["Attempt", "Status", "Started", "Took", "Version", "Cause"];
export const TRIGGER_LABELS = {
  schedule: "on schedule",
  manual: "by hand",
  api: "on request",
  backfill: "as a backfill",
  application: "by the application",
  file: "by a file",
  job: "after another job",
  signal: "by a signal",
};

/** Renders the name, status and metadata of the attempt of `tree`, followed by `buttons`. */
export function renderHeading(tree, buttons) {
  const { attempt, report } = tree;
  const attemptLinks = report.attempts.slice(-MAX_ATTEMPT_LINKS).map((otherAttempt) => ({
    label: [renderStatusIcon(otherAttempt.status), `attempt ${otherAttempt.number}`],
    href: buildAttemptLink(report.run, otherAttempt),
    isCurrent: otherAttempt === attempt,
  }));
  const status = h("span", { role: "status" }, renderStatusBadge(attempt.status));
  return h(
    ".heading",
    h("div", h("h1", getRunName(report.run), status), renderMetadata(tree)),
    h(
      ".buttons",
      attemptLinks.length > 1 && renderNavigation("segments", "Attempts", attemptLinks),
      buttons,
    ),
  );
}

/** Renders why the attempt did not succeed. `buildGraphLink(path)` links to a task in the graph. */
export function renderCause(tree, buildGraphLink, isResumable) {
  const { status, error } = tree.attempt;
  if (status === "succeeded" || isInProgress(tree.attempt)) return null;
  const taskLink =
    error && h("a", { href: buildGraphLink(tree.causeTask?.path) }, shortenPath(error.path));
  const headlines = {
    failed: ["First cause", taskLink && [", in ", taskLink]],
    interrupted: taskLink
      ? ["Interrupted in ", taskLink]
      : "The run was interrupted before it could finish.",
    cancelled: "The run was cancelled. What had finished is kept.",
    abandoned: "The run was abandoned, and cannot be resumed. Its committed writes remain.",
  };
  const errors = tree.report.problems.filter((problem) => problem.severity === "error");
  const needsCommand = tree.isLatestAttempt && !isResumable && status !== "abandoned";
  return h(
    "section.cause",
    { "data-status": status, "aria-label": "Cause" },
    h("h2", renderStatusIcon(status), h("span", headlines[status])),
    error && renderFailure(error),
    errors.length > 1 &&
      h(
        "details",
        h("summary", `All ${errors.length} errors of validation`),
        renderProblems(errors),
      ),
    needsCommand && h("p.note", "To go on: ", h("code", `packtrain resume ${tree.report.run.id}`)),
  );
}

/** Renders the Details tab: the parameters, attempts and validation problems in `tree`. */
export function renderDetails(tree) {
  const { run, parameters, problems, attempts } = tree.report;
  const attemptRows = attempts.map((attempt) => createAttemptRow(run, attempt));
  const runProperties = renderProperties([
    ["Id", run.id],
    ["Job", run.job],
    ["Package", run.package],
    ["Scheduled time", formatFullTime(run.scheduled)],
  ]);
  return h(
    ".details",
    renderSection("Parameters", renderParameters(parameters)),
    renderSection("Attempts", renderTable(ATTEMPT_COLUMNS, attemptRows)),
    problems.length > 0 && renderSection("Validation", renderProblems(problems)),
    renderSection("Run", runProperties),
  );
}

function buildAttemptLink(run, { number }) {
  return buildLinkWith({ attempt: number === run.attempt ? null : number });
}

function renderMetadata(tree) {
  const { attempt } = tree;
  const { id, project, trigger } = tree.report.run;
  const startTime = renderTime(attempt.started);
  const values = [project, attempt.version && `version ${attempt.version}`, h("code", id)];
  if (attempt.number === 1) values.push(["started ", startTime, ` ${TRIGGER_LABELS[trigger]}`]);
  else values.push(["resumed ", startTime]);
  const duration = formatDuration(tree.durationSeconds);
  if (isInProgress(attempt) && !attempt.finished) values.push(`going for ${duration}`);
  else if (attempt.status !== "interrupted") values.push(`took ${duration}`);
  const items = values.filter(Boolean).map((value) => h("li", value));
  return h("ul.metadata", items);
}

function renderProblems(problems) {
  const renderProblem = ({ severity, path, message, file, line }) =>
    h(
      "li",
      h("strong", `${severity}: `),
      h("code", shortenPath(path)),
      ` ${message} `,
      file && h("small", [file, line].filter(Boolean).join(":")),
    );
  const hiddenCount = problems.length - MAX_PROBLEMS;
  return h(
    "ul.problems",
    problems.slice(0, MAX_PROBLEMS).map(renderProblem),
    hiddenCount > 0 && h("li", `and ${hiddenCount} more, which packtrain logs prints`),
  );
}

function renderParameters(parameters) {
  const entries = Object.entries(parameters).map(([name, value]) => [
    [name.replace(PROJECT_PREFIX, ""), name.startsWith(PROJECT_PREFIX) && " (project)"],
    h("code", formatValue(value)),
  ]);
  if (!entries.length) return h("p.note", "It has none.");
  return renderProperties(entries);
}

function createAttemptRow(run, attempt) {
  const { number, status, started, finished, version, error } = attempt;
  const cells = [
    h("a.name", { href: buildAttemptLink(run, attempt) }, `Attempt ${number}`),
    renderStatusBadge(status),
    formatFullTime(started),
    finished && formatDuration(getSecondsBetween(started, finished)),
    version,
    error && h("span.clipped", getFirstLine(error.message)),
  ];
  return { key: number, cells };
}
