// A first call for a model or an op, which should work as it stands.

import { call } from "./server.js";

const IMAGE = [1, 3, 224, 224];
const SEQUENCE_LENGTH = 8;

function valuesFor(datatype) {
  if (datatype === "BYTES") return ["hello"];
  if (datatype === "BOOL") return [true];
  return datatype.includes("INT") ? [1] : [0.1, 0.9, 0.3, 0.7, 0.5, 0.2, 0.8];
}

function tensor(name, datatype, shape, values = valuesFor(datatype)) {
  return { name, datatype, shape, values: values.slice(0, shape.reduce((size, length) => size * length, 1)) };
}

function withoutFreeLengths(shape) {
  const usual = (axis) => (shape.length === IMAGE.length ? IMAGE[axis] : axis ? SEQUENCE_LENGTH : 1);
  return shape.map((length, axis) => (length < 0 ? usual(axis) : length));
}

export async function forModel(name) {
  const path = `models/${encodeURIComponent(name)}`;
  const { platform, inputs, outputs } = await call(`v2/${path}`);
  const listed = (specs) => specs.map((spec) => `${spec.name} [${spec.shape.join(", ")}]`).join(", ");
  return {
    path: `v1/${path}/infer`,
    summary: `${listed(inputs)} → ${listed(outputs)} (${platform}; -1 is any length)`,
    inputs: inputs.map((spec) => tensor(spec.name, spec.datatype, withoutFreeLengths(spec.shape))),
    params: [],
  };
}

/** A schema does not say how the inputs' shapes must fit together, so each built-in op has a sample. */
export async function forOp(schema) {
  const samples = await call("page/samples.json");
  const guessed = schema.inputs.filter((spec) => !spec.optional).map(() => ["FP32", [4]]);
  const sample = Object.hasOwn(samples, schema.name) ? samples[schema.name] : { inputs: guessed.length ? guessed : [["FP32", [4]]] };
  const nameAt = (position) => schema.inputs[position]?.name ?? `input ${position}`;
  const given = sample.inputs.map((described, position) => tensor(nameAt(position), ...described));
  const leftOut = schema.inputs.slice(given.length).map((spec) => ({ name: spec.name, datatype: "FP32" }));
  return {
    path: `v1/ops/${schema.name}/run`,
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
