// Tensors as the protocol's binary data, which alone can carry a file.

export const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);

/** An input has JSON `data`, or `elements`: the texts or files of a BYTES tensor. */
export function encodeRequest({ inputs, ...fields }) {
  const binary = [];
  const described = inputs.map(({ elements, ...input }) => {
    if (!elements) return input;
    const blobs = elements.map((element) => new Blob([element]));
    binary.push(new Blob(blobs.flatMap((blob) => [Uint32Array.of(blob.size), blob])));
    return { ...input, parameters: { binary_data_size: binary.at(-1).size } };
  });
  const json = new Blob([JSON.stringify({ inputs: described, ...fields })]);
  return { body: new Blob([json, ...binary]), jsonLength: json.size };
}

function halfFloat(bits) {
  const [sign, exponent, fraction] = [bits >> 15 ? -1 : 1, (bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 1024 + fraction : 2 * fraction) * 2 ** (exponent - 25);
}

const ARRAYS = {
  INT8: Int8Array, INT16: Int16Array, INT32: Int32Array, INT64: BigInt64Array,
  UINT8: Uint8Array, UINT16: Uint16Array, UINT32: Uint32Array, UINT64: BigUint64Array,
  FP32: Float32Array, FP64: Float64Array,
};

/** BYTES gives an array of bytes for each element. A type that JavaScript lacks, such as FP8, gives its bits. */
function valuesIn(bytes, datatype) {
  const Numbers = ARRAYS[datatype.replace(/^Q/, "")];
  if (Numbers) return new Numbers(bytes.buffer);
  if (datatype === "BOOL") return Array.from(bytes, Boolean);
  if (datatype === "FP16") return Float32Array.from(new Uint16Array(bytes.buffer), halfFloat);
  if (datatype === "BF16") return new Float32Array(Uint32Array.from(new Uint16Array(bytes.buffer), (bits) => bits << 16).buffer);
  if (datatype !== "BYTES") return Array.from(bytes, (bits) => `0x${bits.toString(16).padStart(2, "0")}`);
  const elements = [];
  for (let at = 0, view = new DataView(bytes.buffer); at < bytes.length; at += 4 + elements.at(-1).length) {
    elements.push(bytes.subarray(at + 4, at + 4 + view.getUint32(at, true)));
  }
  return elements;
}

export function decodeOutputs(outputs, bytes) {
  let at = 0;
  return outputs.map(({ name, datatype, shape, parameters }) => {
    const own = bytes.slice(at, (at += parameters.binary_data_size));
    return { name, datatype, shape, values: valuesIn(own, datatype) };
  });
}

/** A BYTES element as text, or null if it is not UTF-8. */
export function textIn(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return null;
  }
}
