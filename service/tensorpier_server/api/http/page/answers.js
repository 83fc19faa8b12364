// Shows a call's responses. A view is made for each run, from its request: `add` takes a response's outputs.

import { bytes, count, html, several, span, table } from "./dom.js";
import { preview } from "./pictures.js";
import { textIn } from "./tensors.js";

const VALUES_SHOWN = 60;
const LETTERS_SHOWN = 20_000;
const RESPONSES_SHOWN = 20;

const number = (value, datatype) => String(/^B?FP?(16|32)$/.test(datatype) ? Number(value.toPrecision(7)) : value);
const firstOf = (outputs, wanted) => outputs.find(({ name }) => name === wanted)?.values[0];

function element(value) {
  const text = textIn(value);
  if (text === null) return [span("quiet", `${bytes(value.length)} that are not text `), preview(new Blob([value]))];
  const more = text.length - LETTERS_SHOWN;
  return [text.slice(0, LETTERS_SHOWN), ...(more > 0 ? [span("quiet", ` and ${count(more)} more characters`)] : [])];
}

function tensor({ name, datatype, shape, values }) {
  const first = [...values.slice(0, VALUES_SHOWN)];
  const heading = [html("b", {}, name), span("quiet", ` ${datatype} [${shape.join(", ")}]`)];
  let more = values.length > first.length ? `and ${count(values.length - first.length)} more` : "";
  if (more && values instanceof Float32Array && values.length === shape.at(-1)) {
    const at = values.reduce((best, value, position) => (value > values[best] ? position : best), 0);
    more += `; the largest is ${number(values[at], datatype)}, at index ${at}`;
  }
  const lines = datatype === "BYTES" ? first.map(element) : [[first.map((value) => number(value, datatype)).join(", ")]];
  return html("pre", {}, ...heading, ...lines.map((line) => html("div", {}, ...line)), span("quiet", more));
}

export function tensorsView(place) {
  const earlier = html("p", { class: "quiet" });
  const shown = html("div");
  let responses = 0;
  place.append(earlier, shown);
  return {
    add(outputs) {
      shown.append(html("div", {}, ...outputs.map(tensor)));
      if (++responses <= RESPONSES_SHOWN) return;
      shown.firstChild.remove();
      earlier.textContent = `after ${several(responses - RESPONSES_SHOWN, "earlier response")}`;
    },
  };
}

const scrolling = (node) => html("div", { class: "scrolls" }, node);

/** A reranker's documents with their scores, the best first. */
export const rankingView = (place, { inputs }) => ({
  add([{ values }]) {
    const documents = inputs.find(({ name }) => name === "documents").elements;
    const ranked = documents.map((text, at) => [text, values[at]]).sort((one, other) => other[1] - one[1]);
    place.append(scrolling(table(["Document", "Score"], ranked.map(([text, score]) => [text, score.toPrecision(4)]))));
  },
});

/** A pipeline's `result`: a table for each text or file. */
export const findingsView = (place, { inputs: [{ elements }] }) => ({
  add([{ values }]) {
    const cell = (value) => {
      if (typeof value === "number" && !Number.isInteger(value)) return value.toPrecision(4);
      return typeof value === "object" && value ? Object.entries(value).map((pair) => pair.join(" ")).join(", ") : String(value);
    };
    values.forEach((value, at) => {
      const found = JSON.parse(textIn(value));
      const columns = Object.keys(found[0] ?? {}).sort((one, other) => (typeof found[0][other] === "string") - (typeof found[0][one] === "string"));
      const rows = found.map((row) => columns.map((column) => cell(row[column])));
      place.append(html("p", {}, html("b", {}, elements[at].name ?? elements[at])), scrolling(table(columns, rows, "Nothing was found.")));
    });
  },
});

/** Generated text, which grows as it comes. `note` says how it ended. */
export function growingText(node) {
  const view = {
    add(outputs) {
      node.append(textIn(firstOf(outputs, "text_output") ?? new Uint8Array()));
      const tokens = outputs.find(({ name }) => name === "usage")?.values[1];
      const reason = textIn(firstOf(outputs, "finish_reason") ?? new Uint8Array());
      if (reason) view.note = `${several(tokens, "token")}${reason === "length" ? ", cut at max_tokens" : ""}`;
    },
  };
  return view;
}

export const completionView = (place, { inputs: [{ elements }] }) =>
  growingText(place.appendChild(html("pre", {}, span("quiet", elements[0]))));
