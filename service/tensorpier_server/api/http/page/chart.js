// Each caller's share of device time, stacked, with the present at the right.

import { byId, svg } from "./dom.js";

const HEIGHT = 210;
const MARGIN = { left: 38, top: 8, bottom: 22 };
const COLOURS = 8;
const colours = new Map();

export const nameOf = (caller) => caller.client || caller.tenant;

const keyOf = (caller) => JSON.stringify([caller.tenant, caller.client]);

export const colourOf = (caller) => `var(--series-${colours.get(keyOf(caller))})`;

/** A caller keeps its colour while others come and go. A newcomer gets the one that is least in use. */
export function assignColours(callers) {
  const present = new Set(callers.map(keyOf));
  const uses = Array(COLOURS).fill(0);
  for (const [key, colour] of colours) present.has(key) ? uses[colour]++ : colours.delete(key);
  for (const key of present) {
    if (colours.has(key)) continue;
    colours.set(key, uses.indexOf(Math.min(...uses)));
    uses[colours.get(key)]++;
  }
}

export function drawChart({ callers, step_seconds: stepSeconds }, seconds) {
  const width = byId("chart").clientWidth;
  const steps = seconds / stepSeconds;
  const layers = [];
  let tops = Array(Math.min(steps + 1, callers[0]?.history.length ?? 0)).fill(0);
  for (const caller of tops.length ? callers : []) {
    const bottoms = tops;
    tops = caller.history.slice(-bottoms.length).map((share, at) => bottoms[at] + share);
    layers.push({ caller, bottoms, tops });
  }
  // A light load gets a closer look.
  const highest = [0.02, 0.1, 0.2, 0.4].find((limit) => Math.max(0.001, ...tops) <= limit) ?? 1;
  const x = (stepsAgo) => width - (stepsAgo / steps) * (width - MARGIN.left);
  const y = (share) => MARGIN.top + (1 - Math.min(share / highest, 1)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const points = (shares) => shares.map((share, at) => `${x(shares.length - 1 - at)},${y(share)}`);

  const grid = [0, 0.5, 1].flatMap((part) => {
    const level = y(part * highest);
    return [
      svg("line", { x1: MARGIN.left, x2: width, y1: level, y2: level }),
      svg("text", { x: MARGIN.left - 6, y: level + 4, "text-anchor": "end" }, `${Math.round(part * highest * 100)}%`),
    ];
  });
  const times = [[1, "start"], [0.5, "middle"], [0, "end"]].map(([part, anchor]) => {
    const ago = part * seconds;
    const label = ago === 0 ? "now" : ago < 60 ? `${ago} s ago` : `${ago / 60} min ago`;
    return svg("text", { x: x(part * steps), y: HEIGHT - 4, "text-anchor": anchor }, label);
  });
  const areas = layers.map(({ caller, bottoms, tops }) => {
    const outline = [...points(tops), ...points(bottoms).reverse()].join(" ");
    return svg("polygon", { points: outline, style: { color: colourOf(caller) } }, svg("title", {}, nameOf(caller)));
  });
  const described = { role: "img", "aria-label": "Each caller's share of device time; the table has the figures" };
  byId("chart").replaceChildren(svg("svg", described, ...grid, ...times, ...areas));
}
