// Formatting of numbers, times and paths for display. Times are in the browser's time zone.

const NUMBER_FORMAT = new Intl.NumberFormat("en");
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY_FORMAT = new Intl.DateTimeFormat("en-GB", {
  weekday: "short",
  day: "numeric",
  month: "short",
});
const FULL_FORMAT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "long" });
const MAX_PATH_SEGMENTS = 10;

export const IN_PROGRESS_STATUSES = ["queued", "running", "waiting", "cancelling"];

/** Returns true if `run`, a run or one of its attempts, has not ended. */
export const isInProgress = (run) => IN_PROGRESS_STATUSES.includes(run.status);

export const formatNumber = (number) => NUMBER_FORMAT.format(number);
export const formatTimeOfDay = (time) => TIME_FORMAT.format(new Date(time));
export const formatFullTime = (time) => FULL_FORMAT.format(new Date(time));
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const getSecondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;
export const getFirstLine = (text) => text.trimStart().split("\n", 1)[0];
export const getRunName = (run) => run.job ?? run.package;

/** Returns `count` and `noun`, such as "1 row" or "3,000 rows". */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Formats `seconds` as in "250ms", "1.5s", "2m 5s" or "1h 30m". */
export function formatDuration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)}ms`;
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))}s`;
  const roundedSeconds = Math.round(seconds);
  const minutes = Math.floor(roundedSeconds / 60);
  if (minutes < 60) return `${minutes}m ${roundedSeconds % 60}s`;
  return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

/** Formats `time` as in "today 02:30" or "Mon 4 Jan 02:30". */
export function formatShortTime(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "today" : DAY_FORMAT.format(date);
  return `${day} ${formatTimeOfDay(time).slice(0, 5)}`;
}

/** Formats `time` as in "5 min ago" or "in 3 h". */
export function formatRelativeTime(time) {
  const seconds = getSecondsBetween(Date.now(), time);
  const minutes = Math.round(Math.abs(seconds) / 60);
  if (minutes < 1) return seconds > 0 ? "within a minute" : "just now";
  const interval = formatInterval(minutes);
  return seconds > 0 ? `in ${interval}` : `${interval} ago`;
}

function formatInterval(minutes) {
  if (minutes < 90) return `${minutes} min`;
  const hours = Math.round(minutes / 60);
  if (hours < 48) return `${hours} h`;
  return `${Math.round(hours / 24)} days`;
}

/** Removes the root package from the task path `path`, and the middle of a very long path. */
export function shortenPath(path) {
  const [rootName, ...segments] = path.split("/");
  if (segments.length > MAX_PATH_SEGMENTS) segments.splice(2, segments.length - 6, "…");
  return segments.join("/") || rootName;
}
