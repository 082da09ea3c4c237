// A client of the daemon's HTTP API. URLs are relative, so the page works under any prefix.

import { buildQueryString } from "./components/route.js";

const GET_TIMEOUT_MS = 30_000;

/** A failed request. `status` is the HTTP status code, or 0 if there was no JSON response. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Gets `path`, relative to `api/`, with the parameters in `query`. Status 204 returns null. */
export function getJson(path, query) {
  const signal = AbortSignal.timeout(GET_TIMEOUT_MS);
  return sendRequest(path + buildQueryString(query), { signal });
}

/** Posts `body` as JSON to `path`, relative to `api/`, and returns the parsed response. */
export function postJson(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
}

async function sendRequest(path, options) {
  let response;
  let body = null;
  try {
    response = await fetch(`api/${path}`, options);
    if (response.status !== 204) body = await response.json();
  } catch {
    if (!response) throw new ApiError(0, "The daemon does not answer.");
    throw new ApiError(0, `The daemon answered with status ${response.status}.`);
  }
  if (!response.ok) throw new ApiError(response.status, body.error);
  return body;
}
