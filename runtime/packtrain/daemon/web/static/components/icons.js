// The icons, as SVG paths on a grid of 16 by 16.

import { h } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";

// Each status has a distinct shape, so that it is recognizable without colour.
const ICON_PATHS = {
  succeeded: `${RING}M5.3 8.2l1.9 1.9l3.5-3.9`,
  failed:
    "M5.4 1.75h5.2l3.65 3.65v5.2l-3.65 3.65h-5.2l-3.65-3.65v-5.2zM5.8 5.8l4.4 4.4m0-4.4l-4.4 4.4",
  invalid: `${RING}M8 4.75v3.75m0 2.5v.01`,
  running: "M8 1.75a6.25 6.25 0 1 0 6.25 6.25",
  queued: `${RING}M5.25 8h.01M8 8h.01M10.75 8h.01`,
  waiting: `${RING}M6.5 5.75v4.5m3-4.5v4.5`,
  cancelling: "M8 1.75a6.25 6.25 0 1 0 6.25 6.25M6.25 6.25h3.5v3.5h-3.5z",
  retrying: `${RING}M8 4.75v3.5l2.2 1.3`,
  restored: "M2.4 6a6 6 0 1 1-.3 3M2 2.75v3.4h3.4M6.1 8.3l1.5 1.5l2.8-3.1",
  rolled_back: "M5.5 2.5l-3 3l3 3M2.5 5.5h7a4 4 0 0 1 0 8h-4",
  cancelled: `${RING}M6.25 6.25h3.5v3.5h-3.5z`,
  interrupted: "M8 2l6.5 11.5h-13zM8 6.75v2.75m0 2v.01",
  abandoned: `${RING}M5.8 5.8l4.4 4.4m0-4.4l-4.4 4.4`,
  disabled: `${RING}M3.7 12.3l8.6-8.6`,
  not_run: `${RING}M5.5 8h5`,
  pending: RING,
  start: "M5 3l8 5l-8 5z",
  pause: "M5.5 3.5v9m5-9v9",
  open: "M6 4l4 4l-4 4",
  close: "M4 6l4 4l4-4",
  remove: "M4 4l8 8m0-8l-8 8",
  plus: "M3.5 8h9M8 3.5v9",
  minus: "M3.5 8h9",
  fit: "M2.5 6v-3.5h3.5m4 0h3.5v3.5m0 4v3.5h-3.5m-4 0h-3.5v-3.5",
  critical: "M9 1.75l-5.5 7.25h4l-.5 5.25l5.5-7.25h-4z",
  logo: "M1.5 6h3v3h-3zM6.5 6h3v3h-3zM11.5 3.5h3v5.5h-3zM1.5 12h13",
};

export function renderIcon(name) {
  const props = { class: `icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": "true" };
  return h("svg.icon", props, h("path", { d: ICON_PATHS[name] }));
}
