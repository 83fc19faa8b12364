"""The live view's document, for either front end, with only what the asker may see."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from tensorpier.protocol import __version__
from tensorpier.protocol.overview import CallerActivity, ModelInMemory, Overview, Percentiles, TargetActivity
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.engine.core import Core
from tensorpier_server.telemetry.activity import STEP_SECONDS, STEPS, Activity, Latencies, combined
from tensorpier_server.telemetry.monitor import NO_TARGET
from tensorpier_server.telemetry.series import Series
from tensorpier_server.tenants.tenant import Caller, Tenant

_CURRENT_STEPS = 5


def overview(core: Core, asker: Tenant) -> Overview:
    only = None if core.may_see_all(asker) else asker
    now, reason = time.monotonic(), core.why_not_ready()
    devices = core.devices_in_use()
    if only is not None:
        devices = [{**device, "memory_used": None, "device_seconds": None} for device in devices]
    return {
        "version": __version__,
        "ready": not reason,
        "reason": reason,
        "time": time.time(),
        "uptime_seconds": now - core.monitor.started_at,
        "viewer": asker.name,
        "sees_all": only is None,
        "has_keys": core.tenants.has_keys,
        "queued": core.scheduler.queued(only),
        "step_seconds": STEP_SECONDS,
        "devices": devices,
        "tenants": core.usage(asker),
        "callers": list(_callers(core, only, now)),
        "targets": _targets(core, only, now),
        "models": list(_models(core, asker)),
        "faults": core.monitor.faults.latest(only),
    }


def _callers(core: Core, only: Tenant | None, now: float) -> Iterator[CallerActivity]:
    activities = core.monitor.activities
    for tenant in [only] if only else core.tenants:
        if tenant.keyed:
            yield _caller(core, activities.of(Caller(tenant, ""), now), core.scheduler.queued(tenant), now)
            continue
        waiting: Counter[str] = Counter()
        for client, count in core.scheduler.queued_by_client(tenant).items():
            activity = activities.of(Caller(tenant, client), now)
            activity.step_at(now)  # it is not away, though none of its requests may have ended yet
            waiting[activity.client] += count
        own = [activity for activity in activities if activity.tenant == tenant.name]
        if only:  # beside keys, a stranger does not get the other strangers' names
            yield _caller(core, combined(tenant.name, "", own, now), waiting.total(), now)
        else:
            yield from (_caller(core, each, waiting[each.client], now) for each in own if each.idle_steps(now) < STEPS)


def _caller(core: Core, activity: Activity, queued: int, now: float) -> CallerActivity:
    latest, devices = int(now / STEP_SECONDS), len(core.workers.device_contexts)
    first = max(latest - STEPS, int(core.monitor.started_at / STEP_SECONDS))
    history = [0.0] * (latest - first)
    for number, step in activity.steps.items():
        if first <= number < latest:
            history[number - first] = round(step.device_seconds / STEP_SECONDS / devices, 5)
    current = [activity.steps[at] for at in range(latest - _CURRENT_STEPS, latest + 1) if at in activity.steps]
    seconds = now - max((latest - _CURRENT_STEPS) * STEP_SECONDS, core.monitor.started_at)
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


def _targets(core: Core, only: Tenant | None, now: float) -> list[TargetActivity]:
    by_name: defaultdict[str, list[Series]] = defaultdict(list)
    for (_, name), series in core.monitor.series_of(only).items():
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


def _models(core: Core, asker: Tenant) -> Iterator[ModelInMemory]:
    for _, entry in sorted(core.models.visible(asker).items()):
        for state in entry.states():
            version = entry.serving.get(state["version"])
            yield {**state, "memory_bytes": version.size if version is not None and version.loaded else 0}


def _percentiles(sources: Iterable[Latencies], now: float) -> Percentiles | None:
    ordered = sorted(seconds for source in sources for seconds in source.recent(now))
    if not ordered:
        return None
    p50, p90, p99 = (round(ordered[math.ceil(len(ordered) * rank / 100) - 1], 6) for rank in (50, 90, 99))
    return {"p50": p50, "p90": p90, "p99": p99}
