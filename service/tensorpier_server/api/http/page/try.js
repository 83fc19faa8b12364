// The form that runs a model or an op.

import { byId, count, duration, html, span } from "./dom.js";
import { forModel, forOp } from "./prefill.js";
import { call, parse } from "./server.js";

const MOST_VALUES = 4_000_000;
const VALUES_SHOWN = 60;
const FIRST_OP = "topk";
let schemas = null;
let offered = "";
let form = null; // the call that the fields describe
let turn = 0; // so that a slow answer does not replace a later one

/** Called with each overview. It leaves the form alone unless what is chosen has gone. */
export async function offerTargets(models) {
  const names = [...new Set(models.filter((model) => model.state === "READY").map((model) => model.name))];
  if (offered === JSON.stringify(names)) return;
  offered = JSON.stringify(names);
  try {
    // ONNX's operators are too many for a menu, and their schemas give no example to fill a form with.
    const own = (await call("v1/ops")).filter((schema) => !schema.name.startsWith("onnx."));
    schemas = new Map(own.map((schema) => [schema.name, schema]));
  } catch {
    offered = ""; // the next overview tries again
    return;
  }
  const list = byId("target");
  const chosen = list.value;
  const group = (label, kind, members) =>
    html("optgroup", { label }, ...members.map((name) => html("option", { value: `${kind}:${name}` }, name)));
  list.replaceChildren(group("Models", "model", names), group("Ops", "op", [...schemas.keys()]));
  list.value = chosen;
  if (list.value) return;
  // Not one that is unloaded: opening the page should not evict anything.
  const loaded = models.find((model) => model.memory_bytes);
  list.value = loaded ? `model:${loaded.name}` : `op:${FIRST_OP}`;
  await choose();
}

async function choose() {
  const [, kind, name] = /^(\w+):(.*)$/s.exec(byId("target").value);
  for (const id of ["summary", "inputs", "params"]) byId(id).replaceChildren();
  form = null;
  await inTurn(kind === "model" ? forModel(name) : forOp(schemas.get(name)), (first) => {
    form = { path: first.path, inputs: first.inputs.map(tensorField), params: first.params.map(paramField) };
    byId("summary").textContent = first.summary;
    byId("inputs").replaceChildren(...form.inputs.map((field) => field.node));
    byId("params").replaceChildren(...form.params.map((field) => field.node));
  });
}

async function inTurn(work, use) {
  const mine = ++turn;
  byId("run").disabled = true;
  byId("result").replaceChildren();
  try {
    const answer = await work;
    if (mine === turn) use(answer);
  } catch (failure) {
    if (mine === turn) showFailure(failure);
  }
  if (mine === turn) byId("run").disabled = !form;
}

const textBox = (value, placeholder = "") => html("input", { value, placeholder, spellcheck: "false" });
const listed = (values) => values.map((value) => JSON.stringify(value)).join(", ");

function listIn(box, what) {
  try {
    return parse(`[${box.value.trim().replace(/,$/, "")}]`).flat(Infinity);
  } catch {
    throw new Error(`${what} must be JSON values with commas between them`);
  }
}

function tensorField({ name, summary, datatype, shape, values }) {
  const hint = shape ? "" : "left out";
  const boxes = [textBox(datatype), textBox(listed(shape ?? []), hint), textBox(listed(values ?? []), hint)];
  const labels = ["Type", "Shape", "Values, repeated to fill the shape"].map((text, at) => html("label", {}, text, boxes[at]));
  const read = () => {
    const lengths = listIn(boxes[1], `the shape of ${name}`);
    const given = listIn(boxes[2], `the values of ${name}`);
    if (!lengths.length && !given.length) return [];
    const size = lengths.reduce((product, length) => product * length, 1);
    if (size > MOST_VALUES) throw new Error(`${name} has ${count(size)} values; this form sends up to ${count(MOST_VALUES)}`);
    const data = given.length && given.length < size ? Array.from({ length: size }, (_, at) => given[at % given.length]) : given;
    return [{ name, datatype: boxes[0].value.trim(), shape: lengths, data }];
  };
  return { node: html("div", { class: "tensor", title: summary ?? "" }, html("b", {}, name), ...labels), read };
}

function paramField({ name, summary, choices, value, default: usual }) {
  const written = (given) => (given == null ? "" : typeof given === "string" ? given : JSON.stringify(given));
  const usualChoice = Object.keys(choices ?? {}).find((choice) => choices[choice] === usual);
  const box = textBox(written(value), written(usualChoice ?? usual));
  const options = Object.keys(choices ?? {}).map((choice) => html("option", { value: choice }));
  if (choices) box.setAttribute("list", `choices-${name}`);
  const read = () => {
    const text = box.value.trim();
    try {
      return text ? [[name, parse(text.includes(",") && !text.startsWith("[") ? `[${text}]` : text)]] : [];
    } catch {
      return [[name, text]];
    }
  };
  return { node: html("label", { title: summary }, name, box, html("datalist", { id: `choices-${name}` }, ...options)), read };
}

async function send() {
  const inputs = form.inputs.flatMap((field) => field.read());
  const params = Object.fromEntries(form.params.flatMap((field) => field.read()));
  return call(form.path, { body: form.params.length ? { inputs, params } : { inputs } });
}

function showAnswer({ outputs, parameters }) {
  const times = `waited ${duration(parameters.queue_time_us / 1e6)}, ran ${duration(parameters.device_time_us / 1e6)}`;
  const shown = outputs.map(({ name, datatype, shape, data }) => {
    const more = data.length > VALUES_SHOWN ? `, and ${count(data.length - VALUES_SHOWN)} more` : "";
    const values = data.slice(0, VALUES_SHOWN).map((value) => (/^B?FP?(8|16|32)/.test(datatype) ? rounded(value) : value));
    return html("pre", {}, html("b", {}, name), span("quiet", ` ${datatype} [${shape.join(", ")}]\n`), listed(values) + more);
  });
  byId("result").replaceChildren(span("pill good", "ODLA_SUCCESS"), span("quiet", ` ${times}`), ...shown);
}

const rounded = (value) => (typeof value === "number" ? Number(value.toPrecision(7)) : value);

function showFailure({ status, code, requestId, message }) {
  const details = [code && `HTTP ${code}`, requestId && `request ${requestId}`].filter(Boolean).join(", ");
  byId("result").replaceChildren(span("pill bad", status ?? "error"), span("quiet", ` ${details}`), html("pre", {}, message));
}

byId("target").addEventListener("change", choose);
byId("try").addEventListener("submit", (event) => {
  event.preventDefault();
  if (form) inTurn(send(), showAnswer);
});
