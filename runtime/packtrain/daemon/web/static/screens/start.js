import { getJson, postJson } from "../api.js";
import { AsyncForm } from "../components/dialog.js";
import { h } from "../components/dom.js";
import { formatValue } from "../components/format.js";
import { buildRunLink } from "../components/route.js";
import { renderLoading } from "../components/widgets.js";

const FRESH_FIELD = "--fresh";
const INPUT_PROPS_BY_TYPE = {
  int: { type: "number", step: 1 },
  float: { type: "number", step: "any" },
  decimal: { type: "number", step: "any" },
  date: { type: "date" },
  datetime: { type: "datetime-local", step: 1 },
  time: { type: "time", step: 1 },
};
const SOURCE_LABELS = {
  default: "its default",
  job: "the job’s value",
  environment: "the environment’s value",
  nothing: "no value, so a task that reads it fails",
  variable: "the daemon’s environment variable",
};

/** The form that starts a job or a package. It sends only the parameters that are filled in. */
export class StartScreen extends AsyncForm {
  refreshIntervalMs = 5000;
  #parameters = null;

  constructor({ project, job, package: packageName }) {
    super();
    this.target = { project, job, package: packageName };
    this.title = `Start ${job ?? packageName ?? project}`;
  }

  async refresh() {
    this.#parameters ??= await getJson("parameters", this.target);
  }

  render() {
    if (!this.#parameters) return renderLoading("the parameters");
    const backLink = h("a.button", { href: "#/" }, "Go back");
    return h(
      "form.card.form-card",
      { onsubmit: this.createSubmitHandler((formData) => this.#startRun(formData)) },
      h("p.overline", this.target.project),
      h("h1", this.title),
      h("p", "A new run of the deployed version, from the beginning."),
      this.#parameters.map(renderField),
      this.errorMessage?.includes("--fresh") &&
        h(
          "label.check",
          h("input", { type: "checkbox", name: FRESH_FIELD }),
          "Start anyway, which may repeat committed writes (--fresh)",
        ),
      this.renderError(),
      h(".buttons", this.renderSubmitButton("Start"), backLink),
    );
  }

  async #startRun(formData) {
    const entries = this.#parameters
      .filter(({ name }) => formData.get(name) !== "")
      .map((parameter) => [parameter.name, parseValue(parameter, formData.get(parameter.name))]);
    const run = await postJson("runs", {
      ...this.target,
      parameters: Object.fromEntries(entries),
      fresh: formData.has(FRESH_FIELD),
    });
    location.hash = buildRunLink(run.id);
  }
}

/** Parses `text` as JSON for an object parameter. The daemon converts every other type. */
function parseValue({ name, type }, text) {
  if (type !== "object") return text;
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${name} is an object, so write it as JSON`);
  }
}

function renderField(parameter) {
  const { name, type, description, source, sensitive } = parameter;
  const isRequired = source === null;
  const defaultText = parameter.default !== null && formatValue(parameter.default);
  const fallbackHint = [
    `If left empty: ${SOURCE_LABELS[source]}`,
    defaultText && [", ", h("code", defaultText)],
  ];
  return h(
    "label.field",
    { key: name },
    h("span.name", name, h("span.tag", type ?? "any"), sensitive && h("span.tag", "sensitive")),
    renderInput(parameter, { name, required: isRequired }),
    description && h("small", description),
    h("small", isRequired ? "Required" : fallbackHint),
  );
}

function renderInput({ type, sensitive }, props) {
  if (sensitive) return h("input", { ...props, type: "password", autocomplete: "new-password" });
  if (type === "bool") {
    const options = ["", "true", "false"].map((value) => h("option", { value }, value));
    return h("select", props, options);
  }
  const baseType = type?.split("(")[0];
  return h("input", { ...props, autocomplete: "off", ...INPUT_PROPS_BY_TYPE[baseType] });
}
