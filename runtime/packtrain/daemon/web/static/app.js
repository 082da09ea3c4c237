// The entry point of the served page. It selects the screen for the URL, and polls for its data.
//
// A screen has a `title`, `render()`, `refresh()` and a `refreshIntervalMs`.

import { RunActions } from "./actions.js";
import { ApiError, getJson, postJson } from "./api.js";
import { h, mountView, scheduleRender } from "./components/dom.js";
import { formatTimeOfDay } from "./components/format.js";
import { getCurrentRoute } from "./components/route.js";
import { renderEmptyState, renderNavigation, renderPageHeader } from "./components/widgets.js";
import { RunScreen } from "./run/screen.js";
import { HistoryScreen } from "./screens/history.js";
import { OverviewScreen } from "./screens/overview.js";
import { SignInForm } from "./screens/sign-in.js";
import { StartScreen } from "./screens/start.js";

const MAX_REFRESH_DELAY_MS = 10_000;

const actions = new RunActions(refreshScreen);
const signInForm = new SignInForm(refreshScreen);
let screen;
let screenKey;
let refreshTimer;
let apiError;
let lastRefreshTime;

/** Returns the `key` that identifies the screen for a route, and a function to `create` it. */
function resolveScreen({ path: [section, runId], query }) {
  if (section === "runs" && runId) {
    const runPath = `runs/${encodeURIComponent(runId)}`;
    const dataSource = {
      getReport: (reportQuery) => getJson(`${runPath}/report`, reportQuery),
      getRun: () => getJson(runPath),
      getLog: (logQuery) => getJson(`${runPath}/log`, logQuery),
      getTime: Date.now,
    };
    const create = () => new RunScreen(dataSource, query.attempt, actions);
    return { key: `${runId} ${query.attempt}`, create };
  }
  if (section === "runs") return { key: location.hash, create: () => new HistoryScreen(query) };
  if (section === "start") return { key: location.hash, create: () => new StartScreen(query) };
  return { key: "", create: () => new OverviewScreen(actions) };
}

async function handleNavigation() {
  const route = getCurrentRoute();
  const { key, create } = resolveScreen(route);
  if (key !== screenKey) {
    screen = create();
    screenKey = key;
    if (apiError?.status === 404) apiError = null;
    scrollTo(0, 0);
  }
  if (route.path[0] === "sign-in") {
    history.replaceState(null, "", "#/");
    await signInForm.signInWithLink(route.query.key);
  }
  scheduleRender();
  refreshScreen();
}

async function refreshScreen() {
  const startTime = Date.now();
  const refreshedScreen = screen;
  try {
    await refreshedScreen.refresh();
    apiError = null;
    lastRefreshTime = Date.now();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (refreshedScreen === screen) apiError = error;
  } finally {
    // A slow response lowers the polling rate.
    const backoffMs = Math.min(2 * (Date.now() - startTime), MAX_REFRESH_DELAY_MS);
    clearTimeout(refreshTimer);
    refreshTimer = setTimeout(refreshScreen, Math.max(screen.refreshIntervalMs, backoffMs));
    document.title = `${apiError?.status === 401 ? "Sign in" : screen.title} · packtrain`;
    scheduleRender();
  }
}

function renderPage() {
  if (apiError?.status === 401) {
    return [renderPageHeader(), h("main", { key: "sign-in" }, signInForm.render())];
  }
  const [section] = getCurrentRoute().path;
  const isClientError = apiError?.status >= 400 && apiError.status < 500;
  const signOut = () => postJson("sign-out").then(refreshScreen, refreshScreen);
  return [
    renderPageHeader(
      renderNavigation("tabs", "Sections", [
        { label: "Overview", href: "#/", isCurrent: !section },
        { label: "Runs", href: "#/runs", isCurrent: section === "runs" },
      ]),
      h("button.plain", { onclick: signOut }, "Sign out"),
    ),
    apiError && !isClientError && renderConnectionError(),
    h(
      "main",
      { key: `screen ${screenKey}` },
      isClientError ? renderClientError() : screen?.render(),
    ),
    actions.dialog.render(),
  ];
}

function renderClientError() {
  const overviewLink = h("a", { href: "#/" }, "overview");
  return renderEmptyState(apiError.message, "Check the address, or go to the ", overviewLink, ".");
}

function renderConnectionError() {
  return h(
    "p.disconnected",
    { role: "alert" },
    h("strong", apiError.message),
    lastRefreshTime && ` What you see is from ${formatTimeOfDay(lastRefreshTime)}.`,
    [" Check that ", h("code", "packtrain serve"), " is running; this page keeps trying."],
  );
}

addEventListener("hashchange", handleNavigation);
addEventListener("resize", scheduleRender);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refreshScreen();
});
mountView(document.getElementById("app"), renderPage);
handleNavigation();
