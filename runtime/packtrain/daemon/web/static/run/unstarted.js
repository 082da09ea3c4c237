// The view of a run that is in the queue, or that ended there. It has no attempt and no tasks.

import { h } from "../components/dom.js";
import { getRunName } from "../components/format.js";
import { renderEmptyState, renderStatusBadge, renderTime } from "../components/widgets.js";
import { renderFailure } from "./inspector.js";
import { TRIGGER_LABELS } from "./summary.js";

/** Renders the status of `run`, the reason why it ended, and its `actions`. */
export function renderUnstartedRun(run, actions) {
  const status = h("span", { role: "status" }, renderStatusBadge(run.status));
  const metadata = h(
    "ul.metadata",
    h("li", run.project),
    h("li", h("code", run.id)),
    h("li", "queued ", renderTime(run.started), ` ${TRIGGER_LABELS[run.trigger]}`),
  );
  const causeProps = { "data-status": run.status, "aria-label": "Cause" };
  return h(
    ".run",
    h(
      ".heading",
      h("div", h("h1", getRunName(run), status), metadata),
      h(".buttons", actions.renderAbandonButton(run), actions.renderPrimaryButton(run)),
    ),
    run.error && h("section.cause", causeProps, renderFailure(run.error)),
    renderEmptyState("The run has not started"),
  );
}
