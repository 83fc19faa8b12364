// The figures and tables, from the overview.

import { colourOf, meanShare, nameOf } from "./chart.js";
import { bytes, count, duration, html, percent, several, show, span, table } from "./dom.js";

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const failures = (value) => span(value ? "bad" : "quiet", count(value));
const busiestFirst = (one, other) =>
  other.share - one.share ||
  other.running + other.queued - (one.running + one.queued) ||
  other.requests_per_second - one.requests_per_second ||
  meanShare(other.history) - meanShare(one.history);

export function showPanels(overview) {
  show("figures", ...figures(overview));
  show("callers", callers(overview));
  show("targets", targets(overview));
  show("models", models(overview));
  show("memory", ...memory(overview));
  show("faults", ...faults(overview));
}

function figures({ callers, devices, queued, refusals, sees_all: seesAll }) {
  const refusing = refusals?.per_second ?? 0;
  const failing = sum(callers, "failures_per_second") + refusing;
  const troubles = [failing && `${count(failing)} failing`, refusals?.total && `${count(refusals.total)} refused since the start`];
  const trouble = span(failing ? "bad" : "", troubles.filter(Boolean).join(", ") || "none failing");
  const longestWait = Math.max(0, ...callers.map((caller) => caller.queue_wait?.p99 ?? 0));
  const up = devices.filter((device) => device.ready).length;
  const restarts = sum(devices, "worker_restarts");
  const names = devices.filter((device) => !device.host).map((device) => device.name);
  return [
    [seesAll ? "Device time in use" : "Your device time", percent(Math.min(sum(callers, "share"), 1)), names.join(", ")],
    ["Requests a second", count(sum(callers, "requests_per_second") + refusing), trouble],
    ["Queued", count(queued), `${count(sum(callers, "running"))} running, longest p99 wait ${duration(longestWait)}`],
    ["Workers up", `${up} of ${devices.length}`, several(restarts, "restart")],
  ].map(([label, value, note]) =>
    html("div", { class: "card" }, span("quiet", label), html("strong", {}, value), html("small", { class: "quiet" }, note)),
  );
}

function callers({ callers, tenants, has_keys: hasKeys }) {
  const weights = new Map(tenants.map((tenant) => [tenant.tenant, tenant.weight]));
  const rows = callers.toSorted(busiestFirst).map((caller) => [
    span("named", html("span", { class: "swatch", style: { color: colourOf(caller) } }), nameOf(caller)),
    html("b", {}, percent(caller.share)),
    caller.client ? span("quiet", hasKeys ? "no key" : "–") : String(weights.get(caller.tenant)),
    count(caller.requests_per_second),
    failures(caller.failures_per_second),
    count(caller.running),
    count(caller.queued),
    duration(caller.queue_wait?.p99),
    ...["p50", "p90", "p99"].map((rank) => duration(caller.latency?.[rank])),
  ]);
  const counts = [hasKeys ? "Tenant" : "Caller", "Share", "Weight", "Requests/s", "Failures/s", "Running", "Queued"];
  const times = ["Wait p99", "Latency p50", "p90", "p99"];
  return table([...counts, ...times], rows, "Nobody has called lately. Try a model or an op below.");
}

function targets({ targets }) {
  const rows = targets.map((target) => [
    target.name,
    count(target.requests),
    failures(target.failures),
    duration(target.device_seconds),
    duration(target.latency?.p50),
    duration(target.latency?.p99),
  ]);
  return table(["Name", "Requests", "Failed", "Device time", "Latency p50", "p99"], rows, "None has been called yet.");
}

function models({ models }) {
  const rows = models.map((model) => [
    model.name,
    model.version,
    span(model.state !== "READY" ? "bad" : model.reason ? "quiet" : "good", model.reason || "loaded"),
    model.memory_bytes ? bytes(model.memory_bytes) : "–",
  ]);
  return table(["Name", "Version", "State", "Size"], rows, "There are none. Start the server with --models or --example.");
}

function memory({ devices, tenants }) {
  const gauge = (label, used, limit) => {
    const amount = span("quiet", limit == null ? bytes(used) : `${bytes(used)} of ${bytes(limit)}`);
    const bar = limit ? [html("div", { class: "bar" }, html("div", { style: { width: `${(100 * used) / limit}%` } }))] : [];
    return html("div", { class: "gauge" }, label, amount, ...bar);
  };
  const seen = devices.filter((device) => !device.host && device.memory_used != null);
  const holders = tenants.filter((tenant) => tenant.memory_bytes || tenant.memory_quota != null || tenants.length === 1);
  return [
    ...seen.map((device) => gauge(html("b", {}, device.name), device.memory_used, device.memory_budget)),
    ...holders.map(({ tenant, tensors, uploads, memory_bytes: used, memory_quota: quota }) => {
      const holds = [tensors && several(tensors, "tensor"), uploads.length && several(uploads.length, "upload")];
      const note = holds.filter(Boolean).map((held) => span("quiet", ` · ${held}`));
      return gauge(span("", tenant, ...note), used, quota);
    }),
  ];
}

function faults({ faults, refusals, tenants }) {
  const entry = (kind, note, text) =>
    html("div", { class: "fault" }, span("pill bad", kind), span("quiet", ` ${note}`), html("p", {}, text));
  const refused = ({ total, per_second: rate }) =>
    entry("refused", rate ? `${count(rate)} a second` : "earlier", `${several(total, "request")} had a wrong key or none, or could not be read`);
  const entries = [
    ...(refusals?.total ? [refused(refusals)] : []),
    ...tenants.flatMap(({ tenant, quarantined }) =>
      quarantined.map((target) => entry("quarantine", "in force", `${target} is barred to ${tenant}`)),
    ),
    ...faults.map(({ kind, time, message, request_id: id }) => {
      const when = new Date(time * 1000);
      const shown = when.toDateString() === new Date().toDateString() ? when.toLocaleTimeString() : when.toLocaleString();
      return entry(kind.replace("_", " "), shown, id ? `${message} (request ${id})` : message);
    }),
  ];
  return entries.length ? entries : [html("p", { class: "quiet" }, "None since the server started.")];
}
