"""The live view's document, for either front end, with only what the viewer may see."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from tensorpier.protocol import __version__
from tensorpier.protocol.overview import CallerActivity, ModelInMemory, Overview, Percentiles, TargetActivity
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.telemetry.activity import STEP_SECONDS, STEPS, Activity, Latencies, combined
from tensorpier_server.telemetry.monitor import NO_TARGET
from tensorpier_server.telemetry.series import Series
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.tenant import Caller, Tenant

_CURRENT_STEPS = 5


def overview(state: ServerState, viewer: Tenant, reason: str) -> Overview:
    """`reason` says why the server is not ready, or is empty."""
    state.monitor.flush()
    only = None if state.may_see_all(viewer) else viewer
    now = time.perf_counter()
    return {
        "version": __version__,
        "ready": not reason,
        "reason": reason,
        "time": time.time(),
        "uptime_seconds": now - state.monitor.started_at,
        "viewer": viewer.name,
        "sees_all": only is None,
        "has_keys": state.tenants.has_keys,
        "queued": state.scheduler.queued(only),
        "step_seconds": STEP_SECONDS,
        "devices": state.devices_in_use(with_load=only is None),
        "tenants": state.usage(viewer),
        "callers": list(_callers(state, only, now)),
        "targets": _targets(state, only, now),
        "models": list(_models(state, viewer)),
        "faults": state.monitor.faults.latest(only),
    }


def _callers(state: ServerState, only: Tenant | None, now: float) -> Iterator[CallerActivity]:
    activities = state.monitor.activities
    for tenant in [only] if only else state.tenants:
        if tenant.keyed:
            yield _caller(state, activities.of(Caller(tenant, ""), now), state.scheduler.queued(tenant), now)
            continue
        waiting: Counter[str] = Counter()
        for client, count in state.scheduler.queued_by_client(tenant).items():
            activity = activities.of(Caller(tenant, client), now)
            activity.step_at(now)  # it is not away, though none of its requests may have ended yet
            waiting[activity.client] += count
        own = [activity for activity in activities if activity.tenant == tenant.name]
        if only:  # on a server with keys, a caller without one does not learn the others' names
            yield _caller(state, combined(tenant.name, "", own, now), waiting.total(), now)
        else:
            yield from (_caller(state, each, waiting[each.client], now) for each in own if each.idle_steps(now) < STEPS)


def _caller(state: ServerState, activity: Activity, queued: int, now: float) -> CallerActivity:
    latest, devices = int(now / STEP_SECONDS), len(state.workers.device_contexts)
    first = max(latest - STEPS, int(state.monitor.started_at / STEP_SECONDS))
    history = [0.0] * (latest - first)
    for number, step in activity.steps.items():
        if first <= number < latest:
            history[number - first] = round(step.device_seconds / STEP_SECONDS / devices, 5)
    current = [activity.steps[at] for at in range(latest - _CURRENT_STEPS, latest + 1) if at in activity.steps]
    seconds = now - max((latest - _CURRENT_STEPS) * STEP_SECONDS, state.monitor.started_at)
    return {
        "tenant": activity.tenant,
        "client": activity.client,
        "share": sum(step.device_seconds for step in current) / seconds / devices,
        "history": history,
        "queued": queued,
        "requests_per_second": sum(step.requests for step in current) / seconds,
        "failures_per_second": sum(step.failures for step in current) / seconds,
        "latency": _percentiles([activity.latencies], now),
        "queue_wait": _percentiles([activity.waits], now),
    }


def _targets(state: ServerState, only: Tenant | None, now: float) -> list[TargetActivity]:
    by_name: defaultdict[str, list[Series]] = defaultdict(list)
    for (_, name), series in state.monitor.all_series(only).items():
        by_name[name].append(series)
    by_name.pop(NO_TARGET, None)
    targets: list[TargetActivity] = []
    for name, uses in by_name.items():
        requests = sum(sum(series.requests.values()) for series in uses)
        targets.append(
            {
                "name": name,
                "requests": requests,
                "failures": requests - sum(series.requests.get(OdlaStatus.SUCCESS, 0) for series in uses),
                "device_seconds": sum(series.device_seconds for series in uses),
                "latency": _percentiles([series.recent for series in uses], now),
            }
        )
    return sorted(targets, key=lambda target: -target["device_seconds"])


def _models(state: ServerState, viewer: Tenant) -> Iterator[ModelInMemory]:
    for _, entry in sorted(state.models.visible(viewer).items()):
        for listed in entry.states():
            version = entry.serving.get(listed["version"])
            yield {**listed, "memory_bytes": version.size if version is not None and version.loaded else 0}


def _percentiles(sources: Iterable[Latencies], now: float) -> Percentiles | None:
    ordered = sorted(seconds for source in sources for seconds in source.recent(now))
    if not ordered:
        return None
    p50, p90, p99 = (round(ordered[math.ceil(len(ordered) * rank / 100) - 1], 6) for rank in (50, 90, 99))
    return {"p50": p50, "p90": p90, "p99": p99}
