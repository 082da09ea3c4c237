// The overview's sections for undelivered notifications and skipped fire times.

import { h } from "../components/dom.js";
import { buildRunLink } from "../components/route.js";
import { renderSection, renderTable, renderTime } from "../components/widgets.js";

export function renderUndelivered(deliveries) {
  const rows = deliveries.map((delivery) => ({
    key: delivery.id,
    cells: [
      [
        h("a.name", { href: buildRunLink(delivery.run) }, delivery.subject),
        h("small", `ID ${delivery.id}: ${delivery.notification}, by ${delivery.channel}`),
      ],
      renderTime(delivery.created),
      [delivery.status, h("small", `tries: ${delivery.tries}`)],
      delivery.error,
    ],
  }));
  const hint = h(
    "span.note",
    h("code", "packtrain outbox --retry"),
    " tries them now; ",
    h("code", "--discard ID"),
    " drops one",
  );
  const table = renderTable(["Message", "Written", "State", "Trouble"], rows);
  return renderSection(["Undelivered notifications", hint], table);
}

export function renderSkips(skips) {
  const rows = skips.map(({ project, job, first, last, reason }, index) => ({
    key: index,
    cells: [
      [h("span.name", job), h("small", project)],
      [renderTime(first), first !== last && [" to ", renderTime(last)]],
      reason,
    ],
  }));
  return renderSection("Latest skipped firings", renderTable(["Job", "Due", "Reason"], rows));
}
