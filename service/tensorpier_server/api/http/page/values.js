// Reads numbers as people type them, and as Python, numpy and spreadsheets print them.

import { count, several } from "./dom.js";
import { sizeOf } from "./tensors.js";

export const REPEAT = "...";
const MOST_VALUES = 4_000_000;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const INTEGER = /^[-+]?\d+$/;
const WORDS = new Map([
  ...[["true", true], ["false", false], ["nan", "NaN"]],
  ...["", "+", "-"].flatMap((sign) => ["inf", "infinity"].map((word) => [sign + word, String(Number(`${sign}Infinity`))])),
]);

/** The value for JSON, or undefined if the word is none. A 64-bit integer keeps its digits. */
function valueOf(typed) {
  const word = typed.replaceAll("−", "-");
  if (!NUMBER.test(word)) return WORDS.get(word.toLowerCase());
  const number = Number(word);
  if (INTEGER.test(word) && !Number.isSafeInteger(number)) return JSON.rawJSON?.(String(BigInt(word))) ?? word;
  return Number.isFinite(number) ? number : undefined;
}

/** Values between commas, semicolons or spaces, in lists that are nested as their brackets are. */
function listIn(text, what) {
  if (/(^|[,;[(])\s*[,;]/.test(text)) throw new Error(`${what}: a value is missing before a comma`);
  const open = [[]];
  for (const word of text.match(/[[\]()]|[^\s,;[\]()]+/g) ?? []) {
    if ("[(".includes(word)) {
      open.push([]);
      continue;
    }
    const value = "])".includes(word) ? open.pop() : valueOf(word);
    if (value === undefined) throw new Error(`${what}: "${word.slice(0, 40)}" is not a number`);
    if (!open.length) break;
    open.at(-1).push(value);
  }
  if (open.length !== 1) throw new Error(`${what}: the brackets do not pair up`);
  return open[0].length === 1 && Array.isArray(open[0][0]) ? open[0][0] : open[0];
}

export function readShape(text, name) {
  const shape = listIn(text.replace(/[x×]/gi, " "), `the shape of ${name}`);
  if (!shape.every((length) => Number.isSafeInteger(length) && length >= 0)) {
    throw new Error(`the shape of ${name} must be whole numbers from 0 up; write a length in place of -1`);
  }
  if (sizeOf(shape) > MOST_VALUES) {
    throw new Error(`${name} has ${count(sizeOf(shape))} values; this form sends up to ${count(MOST_VALUES)}`);
  }
  return shape;
}

/** As many values as the shape has. Fewer are repeated only if the text ends with `REPEAT`. */
export function readValues(text, shape, name) {
  const [, pattern] = /^(.*)(?:\.{3}|…)\s*$/s.exec(text) ?? [];
  const nested = listIn(pattern ?? text, `the values of ${name}`);
  const [given, size] = [nested.flat(Infinity), sizeOf(shape)];
  if (given.length === size) return nested; // the server compares the nesting with the shape
  const isShort = given.length && given.length < size;
  if (isShort && pattern) return Array.from({ length: size }, (_, at) => given[at % given.length]);
  const advice = isShort ? `; end them with ${REPEAT} to repeat them` : "";
  throw new Error(`${name} has ${several(given.length, "value")}, but its shape [${shape.join(", ")}] takes ${count(size)}${advice}`);
}

/** A parameter is a number, a list of numbers, JSON, or else text. */
export function readParam(text) {
  if (valueOf(text) !== undefined) return valueOf(text);
  for (const read of [listIn, JSON.parse]) {
    try {
      return read(text);
    } catch {}
  }
  return text;
}
