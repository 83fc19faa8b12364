// Asks for a key if the server wants one, and keeps the view up to date.

import { assignColours, drawChart } from "./chart.js";
import { byId, duration } from "./dom.js";
import { showPanels } from "./panels.js";
import { call, forgetKey, hasKey, useKey } from "./server.js";
import { offerTargets } from "./try.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 10000;
const view = document.querySelector("main");
let latest = null;

function setState(text, kind) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${kind}` });
}

const redrawChart = () => latest && drawChart(latest, Number(byId("span").value));

function showOverview(overview) {
  latest = overview;
  view.hidden = false;
  view.classList.remove("stale");
  setState(overview.ready ? "ready" : overview.reason, overview.ready ? "good" : "bad");
  byId("about").textContent = `${overview.version} · up ${duration(overview.uptime_seconds)}`;
  byId("viewer").textContent = overview.has_keys ? `${overview.viewer} · ${overview.sees_all ? "all tenants" : "own use"}` : "";
  Object.assign(byId("change-key"), { hidden: !overview.has_keys, textContent: hasKey() ? "Forget key" : "Use a key" });
  assignColours(overview.callers);
  redrawChart();
  showPanels(overview);
  offerTargets(overview.models);
}

function askForKey(problem) {
  forgetKey();
  view.hidden = byId("change-key").hidden = true;
  byId("viewer").textContent = "";
  byId("key-problem").textContent = problem;
  byId("key-form").hidden = false;
  byId("key").focus();
  setState("locked", "quiet");
}

async function poll() {
  const asking = () => !byId("key-form").hidden;
  try {
    if (!latest || !document.hidden) {
      const overview = await call("v1/overview", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
      if (!asking()) showOverview(overview);
    }
  } catch (failure) {
    if (failure.code === 401) askForKey(hasKey() ? failure.message : "");
    else {
      setState(failure.status ? `${failure.status}: ${failure.message}` : "no answer; trying again", "bad");
      view.classList.add("stale");
    }
  }
  if (!asking()) setTimeout(poll, POLL_MILLISECONDS);
}

// A change of key loads the page afresh, so that nothing is left of what the last one saw.
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return askForKey("a key is one line of printable ASCII");
  useKey(key);
  location.reload();
});
byId("change-key").addEventListener("click", () => {
  if (!hasKey()) return askForKey("");
  forgetKey();
  location.reload();
});
byId("span").addEventListener("change", redrawChart);
addEventListener("resize", redrawChart);
poll();
