// Describes the form for a model or an op, as plain data, with a first call that should work as it stands.

import { get } from "./server.js";
import { sizeOf } from "./tensors.js";

const IMAGE = [1, 3, 224, 224];
const SEQUENCE_LENGTH = 8;
const LOADING_MILLISECONDS = 600_000; // a model that has never been loaded is loaded to describe it

const texts = (name, text, shape = [-1]) => ({ field: "bytes", name, shape, text });
const files = (name, accept) => ({ field: "bytes", name, shape: [-1], accept });
const params = (...names) => names.map((name) => ({ name }));
const sentences = texts("text_input", "Ada Lovelace walked along the pier in Brighton.");
const GENERATION = {
  params: [{ name: "max_tokens", value: 200 }, ...params("temperature", "seed")],
  fixedParams: { stream: true },
  outputs: ["text_output", "finish_reason", "usage"],
};
const CHAT = { ...GENERATION, inputs: [{ field: "chat" }] };
const TASKS = {
  embedding: { inputs: [sentences], params: params("truncate", "prompt_name", "dimensions") },
  rerank: {
    inputs: [texts("query", "Where do boats tie up?", [1]), texts("documents", "Bread needs an hour to rise.\nFerries moor at the pier.")],
    params: params("truncate"),
    view: "ranking",
  },
  "text-classification": { inputs: [sentences], params: params("truncate") },
  "text-generation": { ...GENERATION, inputs: [texts("text_input", "At the end of the pier", [1])], view: "completion" },
  "image-classification": { inputs: [files("image", "image/*")], params: params("top_k"), view: "findings" },
  "object-detection": { inputs: [files("image", "image/*")], params: params("threshold"), view: "findings" },
  "token-classification": { inputs: [sentences], params: params("aggregation_strategy", "truncate"), view: "findings" },
  translation: { inputs: [sentences], params: params("source_language", "target_language", "max_tokens") },
  "automatic-speech-recognition": { inputs: [files("audio", "audio/*,video/*")], params: params("language") },
};
const SEQUENCE = [
  { name: "sequence_id", value: Math.ceil(Math.random() * 2 ** 30) }, // so as not to join another caller's
  { name: "sequence_start", value: true },
  { name: "sequence_end", value: true },
];

function valuesFor(datatype) {
  if (datatype === "BOOL") return [true];
  return datatype.includes("INT") ? [1] : [0.1, 0.9, 0.3, 0.7, 0.5, 0.2, 0.8];
}

function tensor(name, datatype, shape, values = valuesFor(datatype)) {
  return { field: "tensor", name, datatype, shape, values: values.slice(0, sizeOf(shape)) };
}

function withoutFreeLengths(shape) {
  const image = shape.at(-1) === 3 ? [1, 224, 224, 3] : IMAGE;
  const usual = (axis) => (shape.length === image.length ? image[axis] : axis ? SEQUENCE_LENGTH : 1);
  return shape.map((length, axis) => (length < 0 ? usual(axis) : length));
}

function modelInput({ name, datatype, shape }, optional) {
  if (datatype === "BYTES") {
    const lines = Array(optional ? 0 : Math.abs(sizeOf(shape))).fill("hello");
    return { field: "bytes", name, shape, optional, text: lines.join("\n"), accept: "" };
  }
  return { ...tensor(name, datatype, withoutFreeLengths(shape)), offersPicture: true, ...(optional && { values: null }) };
}

export async function forModel(name) {
  const path = `v2/models/${encodeURIComponent(name)}`;
  const { platform, inputs, outputs } = await get(path, AbortSignal.timeout(LOADING_MILLISECONDS));
  const config = await get(`${path}/config`);
  const { task, prompt_format: format } = config.parameters;
  if (config.backend === "transformers") {
    const form = format?.string_value === "chat" ? CHAT : TASKS[task.string_value];
    return { ...form, summary: `A Hugging Face model for ${task.string_value}` };
  }
  const listed = (specs) => specs.map((spec) => `${spec.name} [${spec.shape.join(", ")}]`).join(", ");
  const optional = new Set(config.input.filter((spec) => spec.optional).map((spec) => spec.name));
  return {
    summary: `${listed(inputs)} → ${listed(outputs)} (${platform}; -1 is any length)`,
    inputs: inputs.map((spec) => modelInput(spec, optional.has(spec.name))),
    params: config.sequence_batching ? SEQUENCE : [],
  };
}

/** A schema does not say how the inputs' shapes must fit together, so each built-in op has a sample. */
export async function forOp(name) {
  const [schema, samples] = await Promise.all([get(`v1/ops/${encodeURIComponent(name)}`), get("page/samples.json")]);
  const guessed = schema.inputs.filter((spec) => !spec.optional).map(() => ["FP32", [4]]);
  const sample = Object.hasOwn(samples, name) ? samples[name] : { inputs: guessed.length ? guessed : [["FP32", [4]]] };
  const nameAt = (position) => schema.inputs[position]?.name ?? `input ${position}`;
  const given = sample.inputs.map((described, position) => tensor(nameAt(position), ...described));
  const leftOut = schema.inputs.slice(given.length).map((spec) => ({ field: "tensor", name: spec.name, datatype: "FP32" }));
  return {
    summary: schema.summary,
    inputs: [...given, ...leftOut].map((input, position) => ({ ...input, summary: schema.inputs[position]?.summary })),
    params: schema.params.map((param) => ({ ...param, value: sample.params?.[param.name] ?? firstGuess(param) })),
  };
}

function firstGuess({ required, type, choices, minimum }) {
  if (!required) return undefined;
  if (choices) return Object.keys(choices)[0];
  const one = type.startsWith("bool") ? false : Math.max(1, minimum ?? 1);
  const length = /\[(\d*)/.exec(type);
  return length ? Array(Number(length[1]) || 1).fill(one) : one;
}
