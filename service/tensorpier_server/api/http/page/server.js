// Calls to the server. Paths are relative, so that the page also works under a gateway's prefix.

import { decodeOutputs, encodeRequest } from "./tensors.js";

const KEY = "tensorpier-key";
const JSON_LENGTH = "inference-header-content-length";
const PATIENCE_MILLISECONDS = 10000;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** An error that the server, or a gateway before it, has answered with. */
export class Refusal extends Error {
  constructor(response, body) {
    super(body.error ?? response.statusText);
    this.code = body.http_code ?? response.status;
    this.status = body.odla_status ?? `HTTP ${response.status}`;
    this.requestId = response.headers.get("x-request-id");
  }
}

/** The server could not be reached, or went away before its reply ended. */
export class NoAnswer extends Error {
  status = "no answer";
  message = "the server cannot be reached, or ended the connection";
}

function unanswered(failure) {
  throw failure.name === "AbortError" ? failure : new NoAnswer();
}

async function send(path, { headers: own, ...options }) {
  const headers = { "tensorpier-client": "the page", ...own };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(unanswered);
  if (!response.ok) throw new Refusal(response, await response.json().catch(() => ({})));
  return response;
}

export async function get(path, signal = AbortSignal.timeout(PATIENCE_MILLISECONDS)) {
  return (await send(path, { signal })).json().catch(unanswered);
}

function post(path, request, signal) {
  const { body, jsonLength } = encodeRequest(request);
  return send(path, { method: "POST", body, headers: { [JSON_LENGTH]: jsonLength }, signal });
}

const jsonIn = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

/** An op's one response. */
export async function* runOp(name, { inputs, params }, signal) {
  const request = { inputs, params, parameters: { binary_data_output: true } };
  const response = await post(`v1/ops/${encodeURIComponent(name)}/run`, request, signal);
  const bytes = new Uint8Array(await response.arrayBuffer().catch(unanswered));
  const length = Number(response.headers.get(JSON_LENGTH) ?? bytes.length);
  const { outputs, parameters } = jsonIn(bytes.subarray(0, length));
  yield { outputs: decodeOutputs(outputs, bytes.subarray(length)), parameters };
}

/** A model's responses as they come. The route takes any model, whether it sends one or many. */
export async function* runModel(name, { inputs, outputs, params }, signal) {
  const request = { inputs, outputs: outputs?.map((wanted) => ({ name: wanted })), parameters: params };
  const response = await post(`v1/models/${encodeURIComponent(name)}/stream`, request, signal);
  const take = readerOf(response.body);
  for (let frame = {}; !frame.final; ) {
    frame = jsonIn(await take(new DataView((await take(4)).buffer).getUint32(0, true)));
    if (frame.error) throw new Refusal(response, frame);
    const size = frame.outputs.reduce((total, output) => total + output.parameters.binary_data_size, 0);
    yield { outputs: decodeOutputs(frame.outputs, await take(size)), parameters: frame.parameters };
  }
}

/** Gives a function that waits for the stream's next `size` bytes. */
function readerOf(stream) {
  const reader = stream.getReader();
  let rest = new Uint8Array();
  return async (size) => {
    const taken = new Uint8Array(size);
    for (let filled = 0; filled < size; ) {
      if (!rest.length) rest = (await reader.read().catch(unanswered)).value;
      if (!rest) throw new NoAnswer();
      const piece = rest.subarray(0, size - filled);
      taken.set(piece, filled);
      filled += piece.length;
      rest = rest.subarray(piece.length);
    }
    return taken;
  };
}
