"""The live view's document, for either protocol, with only what the viewer may see."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from tensorpier.protocol import __version__
from tensorpier.protocol.overview import CallerActivity, ModelInMemory, Percentiles, TargetActivity
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.common.json_text import encode, encode_each, encode_list
from tensorpier_server.telemetry.activity import STEP_SECONDS, STEPS, Activity, Latencies
from tensorpier_server.telemetry.monitor import NO_TARGET
from tensorpier_server.telemetry.series import Kind, Series
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Caller, Tenant

_CURRENT_STEPS = 5


async def overview(state: ServerState, viewer: Tenant, reason: str) -> bytes:
    """An `Overview` as JSON. `reason` says why the server is not ready, or is empty."""
    state.monitor.flush()
    only = None if state.may_see_all(viewer) else viewer
    now = time.perf_counter()
    document: dict[str, object] = {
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
    }
    long_lists: dict[str, Iterable[object]] = {
        "tenants": state.usage(viewer),
        "callers": _callers(state, only, now),
        "targets": sorted(await collect(_targets(state, only, now)), key=lambda target: -target["device_seconds"]),
        "models": _models(state, viewer),
        "faults": state.monitor.faults.latest(only),
    }
    for name, items in long_lists.items():
        document[name] = msgspec.Raw(encode_list(await collect(encode_each(items))))
    return encode(document)


def _callers(state: ServerState, only: Tenant | None, now: float) -> Iterator[CallerActivity | None]:
    activities = state.monitor.activities
    for tenant in [only] if only else list(state.tenants):
        if tenant.keyed:
            yield _caller(state, activities.of(Caller(tenant, ""), now), state.scheduler.queued(tenant), now)
            continue
        waiting: Counter[str] = Counter()
        for client, count in state.scheduler.queued_by_client(tenant).items():
            activity = activities.of(Caller(tenant, client), now)
            activity.step_at(now)  # a waiting client is listed, even if none of its requests has ended
            waiting[activity.client] += count
            yield None
        own = [activity for activity in activities if activity.tenant == tenant.name]
        if only:  # on a server with keys, a caller without one does not learn the others' names
            together = Activity(tenant.name, "")
            for activity in own:
                together.merge(activity, now)
                yield None
            yield _caller(state, together, waiting.total(), now)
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
        "latency": _percentiles(activity.latencies, now),
        "queue_wait": _percentiles(activity.waits, now),
    }


def _targets(state: ServerState, only: Tenant | None, now: float) -> Iterator[TargetActivity | None]:
    by_target: defaultdict[tuple[str, Kind, str], list[Series]] = defaultdict(list)
    for series in state.monitor.all_series(only):
        by_target[series.name, series.kind, series.tenant if series.kind is Kind.UPLOAD else ""].append(series)
        yield None
    by_target.pop((NO_TARGET, Kind.OTHER, ""), None)
    namesakes = Counter(name for name, _, _ in by_target)
    for (name, kind, uploader), uses in by_target.items():
        if namesakes[name] > 1 and kind in (Kind.UPLOAD, Kind.OP):
            name += f" (upload of {uploader})" if uploader else " (op)"
        requests, successes, device_seconds, latest = 0, 0, 0.0, Latencies()
        for series in uses:
            requests += sum(series.requests.values())
            successes += series.requests.get(OdlaStatus.SUCCESS, 0)
            device_seconds += series.device_seconds
            latest.merge(series.recent)
            yield None
        yield {
            "name": name,
            "requests": requests,
            "failures": requests - successes,
            "device_seconds": device_seconds,
            "latency": _percentiles(latest, now),
        }


def _models(state: ServerState, viewer: Tenant) -> Iterator[ModelInMemory]:
    for entry in state.models.visible(viewer):
        for listed in entry.states():
            version = entry.serving.get(listed["version"])
            yield {**listed, "memory_bytes": version.size if version is not None and version.loaded else 0}


def _percentiles(latencies: Latencies, now: float) -> Percentiles | None:
    ordered = sorted(latencies.recent(now))
    if not ordered:
        return None
    p50, p90, p99 = (round(ordered[math.ceil(len(ordered) * rank / 100) - 1], 6) for rank in (50, 90, 99))
    return {"p50": p50, "p90": p90, "p99": p99}
