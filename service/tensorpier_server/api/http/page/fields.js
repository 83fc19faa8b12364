// The form's fields. Each has a `node`, and a `read` that gives its part of the request or throws the reason why not.

import { html, several } from "./dom.js";
import { canHoldPicture, pixelsOf, preview, SCALINGS } from "./pictures.js";
import { sizeOf } from "./tensors.js";
import { readParam, readShape, readValues, REPEAT } from "./values.js";

const textBox = (value, placeholder = "") => html("input", { value, placeholder, spellcheck: "false", autocapitalize: "off" });
export const textArea = (value, attributes) => Object.assign(html("textarea", { rows: 2, ...attributes }), { value });
export const labelled = (text, control, kind = "") => html("label", { class: kind }, html("span", {}, text), control);

function group(name, summary, ...children) {
  return html("div", { class: "field", role: "group", "aria-label": name, title: summary ?? "" }, html("b", {}, name), ...children);
}

/** While a file is chosen, the controls that it stands `insteadOf` are off. */
function filePicker(label, attributes, insteadOf) {
  const picker = html("input", { type: "file", ...attributes });
  const remove = html("button", { type: "button", hidden: "" }, "Remove");
  const pictures = html("span", { class: "pictures" });
  const changed = () => {
    remove.hidden = !picker.files.length;
    for (const control of insteadOf) control.disabled = picker.files.length > 0;
    pictures.replaceChildren(...[...picker.files].map(preview));
  };
  picker.addEventListener("change", changed);
  remove.addEventListener("click", () => {
    picker.value = "";
    picker.focus();
    changed();
  });
  return { node: html("div", { class: "row files" }, labelled(label, picker), pictures, remove), files: () => [...picker.files] };
}

/** Numbers, or the pixels of a picture. Without `values`, the input starts as left out. */
export function tensorField({ name, summary, datatype, shape, values, offersPicture }) {
  const hint = values ? "" : "left out";
  const written = values ? [...values, ...(values.length < sizeOf(shape) ? [REPEAT] : [])] : [];
  const type = textBox(datatype);
  const lengths = textBox(values ? shape.join(", ") : "", hint);
  const numbers = textBox(written.join(", "), hint);
  const node = group(name, summary, labelled("Type", type), labelled("Shape", lengths));
  node.append(labelled(`Values; ${REPEAT} at the end repeats them`, numbers, "rest"));

  const picture = filePicker("Or a picture", { accept: "image/*" }, [numbers]);
  const scaling = html("select", {}, ...Object.keys(SCALINGS).map((each) => html("option", {}, each)));
  if (datatype.includes("INT")) scaling.value = "0 to 255";
  picture.node.append(labelled("RGB, scaled to", scaling));
  if (offersPicture && canHoldPicture(shape)) node.append(picture.node);

  const read = async () => {
    const [file] = picture.files();
    if (!values && !file && !(lengths.value + numbers.value).trim()) return [];
    const given = readShape(lengths.value, name);
    const data = file ? await pixelsOf(file, given, scaling.value) : readValues(numbers.value, given, name);
    return [{ name, datatype: type.value.trim().toUpperCase(), shape: given, data }];
  };
  return { node, read };
}

/** The elements fill the shape's last free dimension, as on the route `generate`. */
function shapeFor(name, declared, elements) {
  const shape = declared.map(Math.abs);
  if (declared.includes(-1)) shape[declared.lastIndexOf(-1)] = Math.floor(elements / sizeOf(shape));
  if (sizeOf(shape) === elements) return shape;
  throw new Error(`${name} has ${several(elements, "element")}, which cannot fill its shape [${declared.join(", ")}]`);
}

/** A BYTES input. It takes texts if there is a first `text`, and files if there are types to `accept`. */
export function bytesField({ name, shape, optional, text, accept }) {
  const takesOne = shape.every((length) => length === 1);
  const area = textArea(text ?? "", { placeholder: optional ? "left out" : "" });
  const attributes = { accept: accept ?? "", ...(takesOne ? {} : { multiple: "" }) };
  const picker = filePicker(`${text == null ? "From" : "Or"} ${takesOne ? "a file" : "files"}`, attributes, [area]);
  const node = group(name);
  if (text != null) node.append(labelled(takesOne ? "Text" : "Texts, one on each line", area, "whole"));
  if (accept != null) node.append(picker.node);

  const read = () => {
    const texts = takesOne ? [area.value] : area.value.split("\n").filter((line) => line.trim());
    const elements = picker.files().length || text == null ? picker.files() : texts;
    if (optional && !elements[0]) return [];
    if (!elements.length) throw new Error(`${name} needs a ${text == null ? "file" : "text"}`);
    return [{ name, datatype: "BYTES", shape: shapeFor(name, shape, elements.length), elements }];
  };
  return { node, read };
}

export function paramField({ name, summary, choices, value, default: usual }) {
  const written = (given) => (given == null ? "" : typeof given === "string" ? given : JSON.stringify(given));
  const usualChoice = Object.keys(choices ?? {}).find((choice) => choices[choice] === usual);
  const box = textBox(written(value), written(usualChoice ?? usual));
  const options = Object.keys(choices ?? {}).map((choice) => html("option", { value: choice }));
  if (choices) box.setAttribute("list", `choices-${name}`);
  const read = () => (box.value.trim() ? [[name, readParam(box.value.trim())]] : []);
  return { node: html("label", { title: summary ?? "" }, name, box, html("datalist", { id: `choices-${name}` }, ...options)), read };
}
