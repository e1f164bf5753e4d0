// The request's form. It puts JSON together as text, since JavaScript's numbers would round an id beyond 2^53.

import { byId, element, span } from "./dom.js";

const TYPED_AS_IS = { autocomplete: "off", autocapitalize: "off", spellcheck: false };

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

const labelled = (name, hint, control) =>
  element("label", { className: "field" }, span("", name, " ", element("small", {}, hint)), control);

/** One input for each column of a single row. */
class Fields {
  constructor(columns) {
    this.columns = columns;
    this.inputs = columns.map((column) => element("input", { placeholder: column.default ?? "null", ...TYPED_AS_IS }));
    this.labels = columns.map((column, index) => labelled(column.name, column.type, this.inputs[index]));
    this.picked = [];
  }

  fill(sample) {
    this.inputs.forEach((input, index) => (input.value = sample.cells[index].text));
    // An input cannot hold a line break, nor tell empty text from null. So a cell that is not edited is sent as it came.
    this.picked = this.inputs.map((input, index) => ({ shown: input.value, json: sample.cells[index].json }));
  }

  /** Returns a cell as JSON, or nothing where the column is left to its default. */
  cell(index) {
    const text = this.inputs[index].value;
    if (text === this.picked[index]?.shown) return this.picked[index].json;
    if (text === "") return this.columns[index].default === null ? "null" : undefined;
    // What is not JSON goes as text, for the gateway to say what it expected.
    return this.columns[index].is_text || !isJson(text) ? JSON.stringify(text) : text;
  }

  body() {
    const members = this.columns.flatMap((column, index) => {
      const json = this.cell(index);
      return json === undefined ? [] : [`${JSON.stringify(column.name)}: ${json}`];
    });
    return `{${members.join(", ")}}`;
  }
}

/** Any rows, as the JSON that an application would send. */
class JsonRows {
  constructor() {
    this.input = element("textarea", { rows: 6, wrap: "off", required: true, ...TYPED_AS_IS });
    this.labels = [labelled("Rows", "a JSON object, or an array of them", this.input)];
  }

  fill(sample) {
    this.input.value = sample.json;
  }

  body() {
    return this.input.value;
  }
}

/** Shows the form of a pipeline, filled with its first sample. Returns a function that gives the request's body. */
export function showForm(pipeline) {
  const form = pipeline.fields ? new Fields(pipeline.fields) : new JsonRows();
  const buttons = pipeline.samples.map((sample) => {
    const onclick = () => form.fill(sample);
    return element("button", { className: "chip", title: sample.label, onclick }, sample.label);
  });
  byId("fields").replaceChildren(...form.labels);
  byId("samples").replaceChildren(...(buttons.length ? [span("quiet", "Samples"), ...buttons] : []));
  if (buttons.length) form.fill(pipeline.samples[0]);
  return () => form.body();
}
