// Asks for a key if the server wants one, and keeps the view up to date.

import { assignColours, drawChart } from "./chart.js";
import { byId, duration } from "./dom.js";
import { showPanels } from "./panels.js";
import { forgetKey, get, hasKey, Refusal, useKey } from "./server.js";
import { offerTargets } from "./try.js";

const POLL_MILLISECONDS = 2000;
const view = document.querySelector("main");
let latest = null;

function setState(text, kind) {
  // A screen reader announces each write.
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: `pill ${kind}` });
}

function redraw() {
  if (!latest) return;
  const seconds = Number(byId("span").value);
  assignColours(latest, seconds);
  drawChart(latest, seconds);
  showPanels(latest);
}

function showOverview(overview) {
  latest = overview;
  view.hidden = byId("to-form").hidden = false;
  view.classList.remove("stale");
  setState(overview.ready ? "ready" : overview.reason, overview.ready ? "good" : "bad");
  byId("about").textContent = `${overview.version} · up ${duration(overview.uptime_seconds)}`;
  byId("viewer").textContent = overview.has_keys ? `${overview.viewer} · ${overview.sees_all ? "all tenants" : "own use"}` : "";
  Object.assign(byId("change-key"), { hidden: !overview.has_keys, textContent: hasKey() ? "Forget key" : "Use a key" });
  redraw();
  offerTargets(overview);
}

function askForKey(problem) {
  forgetKey();
  view.hidden = byId("to-form").hidden = byId("change-key").hidden = true;
  byId("viewer").textContent = "";
  byId("key-problem").textContent = problem;
  byId("key-form").hidden = false;
  byId("key").focus();
  setState("locked", "quiet");
}

async function poll() {
  const asking = () => !byId("key-form").hidden;
  try {
    if (!latest && !hasKey() && (await get("page/needs-key"))) return askForKey("");
    if (!latest || !document.hidden) {
      const overview = await get("v1/overview");
      if (!asking()) showOverview(overview);
    }
  } catch (failure) {
    if (failure.code === 401) askForKey(hasKey() ? failure.message : "");
    else {
      setState(failure instanceof Refusal ? `${failure.status}: ${failure.message}` : "no answer; trying again", "bad");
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
byId("span").addEventListener("change", redraw);
addEventListener("resize", redraw);
poll();
