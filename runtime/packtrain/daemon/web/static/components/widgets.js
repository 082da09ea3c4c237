// Small stateless components that several views use.

import { h } from "./dom.js";
import { formatFullTime, formatRelativeTime, formatShortTime } from "./format.js";
import { renderIcon } from "./icons.js";

export const formatStatus = (status) => status.replace("_", " ");

/** Renders the icon and the name of `status`. */
export function renderStatusBadge(status) {
  return h("span.badge", { "data-status": status }, renderIcon(status), formatStatus(status));
}

/** Renders the icon of `status`, with its name as the tooltip and the accessible label. */
export function renderStatusIcon(status) {
  const label = formatStatus(status);
  const props = { "data-status": status, role: "img", "aria-label": label, title: label };
  return h("span.status-icon", props, renderIcon(status));
}

/** Renders `time` as `formatTime` formats it, with the full time as the tooltip. */
export function renderTime(time, formatTime = formatShortTime) {
  return h("time", { datetime: time, title: formatFullTime(time) }, formatTime(time));
}

export const renderRelativeTime = (time) => renderTime(time, formatRelativeTime);

export function renderEmptyState(headline, ...hint) {
  return h(".empty", h("strong", headline), hint.length > 0 && h("p", hint));
}

export const renderLoading = (subject) => h(".empty", { role: "status" }, `Loading ${subject}…`);

export function renderIconButton(iconName, label, onclick, extraProps = {}) {
  const props = { "aria-label": label, title: label, onclick, ...extraProps };
  return h("button.plain", props, renderIcon(iconName));
}

/** Renders a group of `links`, each with a `label`, an `href` and `isCurrent`. */
export function renderNavigation(className, groupLabel, links) {
  const anchors = links.map(({ label, href, isCurrent }) =>
    h("a", { href, "aria-current": isCurrent }, label),
  );
  return h("nav", { class: className, "aria-label": groupLabel }, anchors);
}

/** Renders `entries`, which are `[name, value]` pairs, omitting those with a falsy value. */
export function renderProperties(entries) {
  const items = entries
    .filter(([, value]) => value)
    .map(([name, value]) => [h("dt", name), h("dd", value)]);
  return h("dl.properties", items);
}

/**
 * Renders `rows`, each with a `key` and `cells`. Every cell has its entry of `columnTitles` as an
 * attribute, which a narrow screen shows in place of the header.
 */
export function renderTable(columnTitles, rows) {
  const renderCell = (content, index) => h("td", { "data-title": columnTitles[index] }, content);
  const headerCells = columnTitles.map((title) => h("th", { scope: "col" }, title));
  const bodyRows = rows.map(({ key, cells }) => h("tr", { key }, cells.map(renderCell)));
  return h("table.card", h("thead", h("tr", headerCells)), h("tbody", bodyRows));
}

export function renderSection(title, ...content) {
  return h("section", h("h2", title), content);
}

export function renderPageHeader(...content) {
  const brandLink = h("a.brand", { href: "#/" }, renderIcon("logo"), "packtrain");
  return h("header.page-header", brandLink, content);
}
