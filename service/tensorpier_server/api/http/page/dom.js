// Builds elements and formats figures. Text only ever becomes a text node, so a name is never read as markup.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value); // the policy forbids the attribute
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const span = (kind, ...children) => html("span", { class: kind }, ...children);

export function table(headings, rows, ifEmpty) {
  if (!rows.length) return html("p", { class: "quiet" }, ifEmpty);
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = html("tbody", {}, ...rows.map((row) => line("td", row)));
  return html("table", {}, html("thead", {}, line("th", headings)), body);
}

/** Leaves what has not changed alone, so that it can be selected and copied. */
export function show(id, ...nodes) {
  const shown = byId(id).childNodes;
  if (shown.length !== nodes.length || nodes.some((node, at) => !node.isEqualNode(shown[at]))) {
    byId(id).replaceChildren(...nodes);
  }
}

export const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const several = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;

export const percent = (part) => (part > 0 && part < 0.001 ? "<0.1%" : `${count(part * 100)}%`);

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${count(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${count(size / 1024 ** power)} ${units[power]}`;
}
