"""The live view's document, for either protocol, with only what the viewer may see."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from tensorpier.protocol import __version__
from tensorpier.protocol.overview import CallerActivity, ModelInMemory, Percentiles, Refusals, TargetActivity
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.common.json_text import encode, encode_each, encode_list
from tensorpier_server.telemetry.activity import CURRENT_STEPS, STEP_SECONDS, STEPS, Activity, Latencies
from tensorpier_server.telemetry.monitor import NO_TARGET, UNKNOWN
from tensorpier_server.telemetry.series import Kind, Series
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Caller, Tenant

# A briefer run is charged before anyone would miss it.
_SHORTEST_RUN_SHOWN_SECONDS = 0.1


class _RunsUnderWay:
    """What the counters lack, as a run is charged only when it ends. One snapshot, so no run counts twice."""

    def __init__(self, state: ServerState, now: float) -> None:
        monitor = state.monitor
        self.counts: Counter[Activity] = Counter()
        self.device_seconds: dict[Series, float] = {}  # with what had been charged
        self._charged: dict[Activity, Activity] = {}
        for request, seconds in state.scheduler.running():
            caller, target = request.caller, request.job.target
            activity = monitor.activities.of(caller, now)
            activity.step_at(now)  # so that it is listed
            self.counts[activity] += 1
            if now - request.started_at < _SHORTEST_RUN_SHOWN_SECONDS:
                continue
            series = monitor.series_of(caller.tenant.name, target)
            self.device_seconds[series] = self.device_seconds.get(series, series.device_seconds) + seconds
            if monitor.takes_a_share(target):
                if activity not in self._charged:
                    self._charged[activity] = Activity(activity.tenant, activity.client)
                    self._charged[activity].merge(activity, now)
                self._charged[activity].charge(seconds, now, request.started_at)

    def added_to(self, activity: Activity) -> Activity:
        return self._charged.get(activity, activity)


async def overview(state: ServerState, viewer: Tenant, reason: str) -> bytes:
    """An `Overview` as JSON. `reason` says why the server is not ready, or is empty."""
    state.monitor.flush()
    only = None if state.may_see_all(viewer) else viewer
    now = time.perf_counter()
    runs = _RunsUnderWay(state, now)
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
        "refusals": _refusals(state, now) if only is None else None,
    }
    targets = await collect(_targets(state, only, runs, now))
    long_lists: dict[str, Iterable[object]] = {
        "tenants": state.usage(viewer),
        "callers": _callers(state, only, runs, now),
        "targets": sorted(targets, key=lambda target: -target["device_seconds"]),
        "models": _models(state, viewer),
        "faults": state.monitor.faults.latest(only),
    }
    for name, items in long_lists.items():
        document[name] = msgspec.Raw(encode_list(await collect(encode_each(items))))
    return encode(document)


def _callers(
    state: ServerState, only: Tenant | None, runs: _RunsUnderWay, now: float
) -> Iterator[CallerActivity | None]:
    activities = state.monitor.activities
    for tenant in [only] if only else list(state.tenants):
        if tenant.keyed:
            activity = activities.of(Caller(tenant, ""), now)
            yield _caller(state, runs.added_to(activity), state.scheduler.queued(tenant), runs.counts[activity], now)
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
                together.merge(runs.added_to(activity), now)
                yield None
            yield _caller(state, together, waiting.total(), sum(runs.counts[each] for each in own), now)
        else:
            for each in own:
                if each.idle_steps(now) < STEPS:
                    yield _caller(state, runs.added_to(each), waiting[each.client], runs.counts[each], now)


def _caller(state: ServerState, activity: Activity, queued: int, running: int, now: float) -> CallerActivity:
    latest, devices = int(now / STEP_SECONDS), len(state.workers.device_contexts)
    first = max(latest - STEPS, int(state.monitor.started_at / STEP_SECONDS))
    history = [0.0] * (latest - first)
    for number, step in activity.steps.items():
        if first <= number < latest:
            history[number - first] = round(step.device_seconds / STEP_SECONDS / devices, 5)
    current, seconds = activity.current(now), _current_seconds(state, now)
    return {
        "tenant": activity.tenant,
        "client": activity.client,
        "share": current.device_seconds / seconds / devices,
        "history": history,
        "queued": queued,
        "running": running,
        "requests_per_second": current.requests / seconds,
        "failures_per_second": current.failures / seconds,
        "latency": _percentiles(activity.latencies, now),
        "queue_wait": _percentiles(activity.waits, now),
    }


def _refusals(state: ServerState, now: float) -> Refusals:
    activities = state.monitor.activities
    rate = activities.unidentified.current(now).failures / _current_seconds(state, now)
    return {"total": activities.unidentified_total, "per_second": rate}


def _current_seconds(state: ServerState, now: float) -> float:
    return now - max((int(now / STEP_SECONDS) - CURRENT_STEPS) * STEP_SECONDS, state.monitor.started_at)


def _targets(
    state: ServerState, only: Tenant | None, runs: _RunsUnderWay, now: float
) -> Iterator[TargetActivity | None]:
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
            device_seconds += runs.device_seconds.get(series, series.device_seconds)
            latest.merge(series.recent)
            yield None
        if name == UNKNOWN and not requests:  # the first call of an ONNX operator starts there, and then moves
            continue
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
