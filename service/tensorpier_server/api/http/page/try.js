// The form that runs a model or an op. Only its user changes the target: a restart leaves the form as it is.

import { completionView, findingsView, rankingView, tensorsView } from "./answers.js";
import { chatField } from "./chat.js";
import { byId, duration, html, span } from "./dom.js";
import { bytesField, paramField, tensorField } from "./fields.js";
import { forModel, forOp } from "./prefill.js";
import { get, NoAnswer, Refusal, runModel, runOp } from "./server.js";

const FIRST_OP = "topk";
const TICK_MILLISECONDS = 1000;
const LONGEST_TASK_MILLISECONDS = 30;
const KINDS = { model: { describe: forModel, run: runModel }, op: { describe: forOp, run: runOp } };
const FIELDS = { tensor: tensorField, bytes: bytesField, chat: chatField };
const VIEWS = { ranking: rankingView, findings: findingsView, completion: completionView };
const menu = byId("target");
let offered = { models: null, uptime: 0 };
let chosen = null; // the target, with its `form` once the server has described it, or else a `failure`
let running = null; // the AbortController of the run under way

/** Called with each overview. */
export async function offerTargets({ models, uptime_seconds: uptime }) {
  const names = [...new Set(models.filter((model) => model.state === "READY").map((model) => model.name))];
  const now = { models: JSON.stringify(names), uptime };
  const hasChanged = now.models !== offered.models || uptime < offered.uptime;
  if (hasChanged && !(await fillMenu(names))) return;
  offered = now;
  if (!chosen) {
    // Not one that is unloaded: opening the page should not evict anything.
    const loaded = models.find((model) => model.state === "READY" && model.memory_bytes);
    menu.value = loaded ? `model:${loaded.name}` : `op:${FIRST_OP}`;
  }
  const wasAway = chosen?.failure instanceof NoAnswer || chosen?.failure?.code >= 502;
  const isOffered = menu.selectedOptions[0].parentNode !== menu;
  if (!chosen || (chosen.failure && isOffered && (wasAway || hasChanged))) choose();
}

async function fillMenu(models) {
  const schemas = await get("v1/ops").catch(() => null);
  if (!schemas) return false;
  // ONNX's operators are too many for a menu, and their schemas give no example to fill a form with.
  const ops = schemas.map((schema) => schema.name).filter((name) => !name.startsWith("onnx."));
  const group = (label, kind, members) =>
    html("optgroup", { label }, ...members.map((name) => html("option", { value: `${kind}:${name}` }, name)));
  const value = menu.value;
  menu.replaceChildren(group("Models", "model", models), group("Ops", "op", ops));
  menu.value = value;
  if (chosen && !menu.value) menu.prepend(html("option", { value }, `${chosen.name} (not available)`));
  menu.value = value;
  return true;
}

function choose() {
  const [, kind, name] = /^(\w+):(.*)$/s.exec(menu.value);
  running?.abort();
  running = null;
  showButtons();
  for (const id of ["summary", "inputs", "params", "answer"]) byId(id).replaceChildren();
  const target = (chosen = { ...KINDS[kind], name });
  showStatus("quiet busy", "loading");
  target.described = describe(target).then(
    () => target === chosen && showStatus(),
    (failure) => {
      target.failure = failure;
      if (target === chosen) showFailure(failure);
    },
  );
}

/** Builds the fields, unless they are there and the target takes what it did. */
async function describe(target) {
  const description = await target.describe(target.name);
  if (target !== chosen || JSON.stringify(description) === JSON.stringify(target.form?.description)) return;
  const inputs = description.inputs.map((input) => FIELDS[input.field](input));
  const params = description.params.map(paramField);
  target.form = { description, inputs, params };
  byId("summary").textContent = description.summary;
  byId("inputs").replaceChildren(...inputs.map((field) => field.node));
  byId("params").replaceChildren(...params.map((field) => field.node));
  // A chat holds its own answers, so it goes last, beside Run.
  byId("result").before(byId(inputs[0]?.view ? "inputs" : "params"));
}

async function requestOf({ description: { outputs, fixedParams }, inputs, params }) {
  const given = await Promise.all(inputs.map((field) => field.read()));
  return { inputs: given.flat(), outputs, params: { ...Object.fromEntries(params.flatMap((field) => field.read())), ...fixedParams } };
}

async function run() {
  if (running || !chosen) return;
  if (chosen.failure) choose();
  const [target, own, started] = [chosen, (running = new AbortController()), performance.now()];
  const elapsed = () => duration((performance.now() - started) / 1000);
  const ticking = setInterval(() => running === own && (byId("details").textContent = elapsed()), TICK_MILLISECONDS);
  let view = null;
  showButtons();
  try {
    await target.described;
    if (running !== own || !target.form) return;
    byId("answer").replaceChildren();
    showStatus("quiet busy", "running");
    showResult();
    const { description, inputs } = target.form;
    const request = await requestOf(target.form);
    own.signal.throwIfAborted();
    view = (inputs[0]?.view ?? VIEWS[description.view] ?? tensorsView)(byId("answer"), request);
    showResult();
    let [times, taskBegan] = [{}, performance.now()];
    for await (const { outputs, parameters } of target.run(target.name, request, own.signal)) {
      own.signal.throwIfAborted();
      if (outputs.length) inView(() => view.add(outputs));
      times = { ...times, ...parameters };
      if (performance.now() - taskBegan > LONGEST_TASK_MILLISECONDS) taskBegan = await nextTask();
    }
    const [waited, ran] = [times.queue_time_us, times.device_time_us].map((time) => duration(time / 1e6));
    const details = "device_time_us" in times ? `waited ${waited}, ran ${ran}` : `took ${elapsed()}`;
    inView(() => showStatus("good", "ODLA_SUCCESS", [details, view.note].filter(Boolean).join(", ")));
  } catch (failure) {
    view?.failed?.();
    if (running !== own) return;
    inView(() => (own.signal.aborted ? showStatus("quiet", "stopped", `after ${elapsed()}`) : showFailure(failure)));
    // The target may have been replaced by one that takes other inputs.
    if (failure instanceof Refusal && failure.code === 400) describe(target).catch(() => {});
  } finally {
    clearInterval(ticking);
    if (running === own) running = null;
    showButtons();
  }
}

/**
 * Responses that have already come are read in one task, so a fast stream would leave no time for drawing or for Stop.
 * It gives the time at which the next task begins. A timer would be slowed down in a hidden tab.
 */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(null);
  return new Promise((resolve) => (port1.onmessage = () => resolve(performance.now()))).finally(() => port1.close());
}

const showResult = () => byId("result").scrollIntoView({ block: "nearest" });

/** Follows the result as it grows, unless the user has scrolled away from it. */
function inView(change) {
  const { top } = byId("result").getBoundingClientRect();
  change();
  if (top >= 0 && top < innerHeight) showResult();
}

/** Run is never `disabled`, which would take the focus from it. */
function showButtons() {
  if (!running && document.activeElement === byId("stop")) byId("run").focus({ preventScroll: true });
  byId("run").ariaDisabled = byId("answer").ariaBusy = String(Boolean(running));
  byId("stop").hidden = !running;
}

function showStatus(kind, status, details = "") {
  byId("status").replaceChildren(...(status ? [span(`pill ${kind}`, status)] : []));
  byId("details").textContent = details;
  byId("problem").textContent = "";
}

function showFailure({ status, code, requestId, message }) {
  showStatus("bad", status ?? "error", [code && `HTTP ${code}`, requestId && `request ${requestId}`].filter(Boolean).join(", "));
  byId("problem").textContent = message;
}

menu.addEventListener("change", choose);
byId("stop").addEventListener("click", () => running?.abort());
byId("try").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
byId("try").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
});
