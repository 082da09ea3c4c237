// The diagram of a data flow: its steps, with the row count of each edge.

import { h } from "../components/dom.js";
import { formatCount } from "../components/format.js";
import { createDiagram } from "./diagram.js";

const STEP_SIZE = { width: 168, height: 34 };
const ERROR_OUTPUTS = ["errors", "misses"];

/** Returns the figure for a task that has `steps`. */
export function createFlowDiagram({ steps, counts, error }) {
  const figuresByName = new Map(steps.map((step) => [step.name, createStepFigure(step, error)]));
  const edges = steps.flatMap(({ name, inputs }) =>
    inputs.map((input) => {
      const [sourceName, outputName] = input.split(/\.(.*)/s);
      const rowCountLabel = Object.hasOwn(counts, input) && formatCount(counts[input], "row");
      return {
        from: figuresByName.get(sourceName),
        to: figuresByName.get(name),
        label: [outputName, rowCountLabel].filter(Boolean).join(": "),
        className: getEdgeClass(outputName, counts[input]),
      };
    }),
  );
  return createDiagram([...figuresByName.values()], edges);
}

function getEdgeClass(outputName, rowCount) {
  if (ERROR_OUTPUTS.includes(outputName)) return "error-edge";
  return rowCount ? "traversed" : null;
}

function createStepFigure({ name, kind }, error) {
  const hasFailed = error?.message.includes(`step '${name}'`);
  const content = [h("span.name", name), h("span.kind", hasFailed ? `${kind} failed` : kind)];
  const props = { key: name, title: name, "data-status": hasFailed && "failed" };
  return { ...STEP_SIZE, render: (style) => h(".step", { ...props, style }, content) };
}
