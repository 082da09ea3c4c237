// Routing by URL fragment, which works under any prefix and in an exported file.

/** Returns the segments of the fragment's `path`, and its `query` as an object. */
export function getCurrentRoute() {
  const [path, ...queryParts] = location.hash.replace(/^#\/?/, "").split("?");
  return {
    path: path.split("/"),
    query: Object.fromEntries(new URLSearchParams(queryParts.join("?"))),
  };
}

/** Returns "?" and the non-empty values of `query`, or "" if there are none. */
export function buildQueryString(query = {}) {
  const entries = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  if (!entries.length) return "";
  return `?${new URLSearchParams(entries)}`.replaceAll("%2F", "/");
}

export const buildLink = (path, query) => `#/${path}${buildQueryString(query)}`;
export const buildRunLink = (runId) => buildLink(`runs/${runId}`);

/** Returns the link to the form that starts `job` or, without one, `package`. */
export function buildStartLink({ project, job, package: packageName }) {
  if (job) return buildLink("start", { project, job });
  return buildLink("start", { project, package: packageName });
}

/** Returns the current link with `queryChanges` applied. A null value removes its parameter. */
export function buildLinkWith(queryChanges) {
  const { path, query } = getCurrentRoute();
  return buildLink(path.join("/"), { ...query, ...queryChanges });
}
