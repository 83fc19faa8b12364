// Each caller's share of device time, stacked, with the present at the right.

import { byId, svg } from "./dom.js";

const HEIGHT = 210;
const MARGIN = { left: 38, top: 8, bottom: 22 };
const COLOURS = 8;
const HOLDERS_LEAD = 1.25; // so that colours do not pass to and fro between equals
const colours = new Map();

export const nameOf = (caller) => caller.client || caller.tenant;

const keyOf = (caller) => JSON.stringify([caller.tenant, caller.client]);

export const colourOf = (caller) => `var(--series-${colours.get(keyOf(caller)) ?? "rest"})`;

export const meanShare = (history) => history.reduce((total, share) => total + share, 0) / (history.length || 1);

/** No colour is shared: the busiest callers have one each, and the rest are grey. A caller keeps its own while it can. */
export function assignColours({ callers, step_seconds: stepSeconds }, seconds) {
  const claimOf = (caller) => {
    const load = caller.share + meanShare(caller.history.slice(-seconds / stepSeconds));
    return colours.has(keyOf(caller)) ? load * HOLDERS_LEAD + Number.MIN_VALUE : load;
  };
  const claims = callers.map((caller) => [keyOf(caller), claimOf(caller)]).sort((one, other) => other[1] - one[1]);
  const busiest = claims.slice(0, COLOURS).map(([key]) => key);
  for (const key of colours.keys()) if (!busiest.includes(key)) colours.delete(key);
  const free = [...Array(COLOURS).keys()].filter((colour) => ![...colours.values()].includes(colour));
  for (const key of busiest) if (!colours.has(key)) colours.set(key, free.shift());
}

export function drawChart({ callers, step_seconds: stepSeconds }, seconds) {
  const width = byId("chart").clientWidth;
  const steps = seconds / stepSeconds;
  const layers = [];
  let tops = Array(Math.min(steps + 1, callers[0]?.history.length ?? 0)).fill(0);
  const layerOf = (caller) => colours.get(keyOf(caller)) ?? COLOURS;
  const drawn = callers.filter((caller) => caller.history.slice(-tops.length).some(Boolean));
  for (const caller of drawn.sort((one, other) => layerOf(one) - layerOf(other))) {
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
