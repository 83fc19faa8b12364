"""`/metrics`: the monitor's counters and the state of the workers, as Prometheus reads them."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tensorpier.protocol import __version__
from tensorpier_server.telemetry.series import Histogram
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.tenant import Tenant

_Labels: TypeAlias = tuple[str, ...]
_Key = TypeVar("_Key", bound=_Labels)
_BY_USE = ("tenant", "target")
_BY_DEVICE = ("device",)
# Each is listed from the start, as Prometheus sees no increase in a series that begins at 1.
_FAULTS = ("worker_death", "failed_start", "hang", "offence", "quarantine", "failed_load", "internal_error")
_process = ProcessCollector(namespace="tensorpier", registry=None)


@dataclass
class _Snapshot:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def exposition(state: ServerState, viewer: Tenant, ready: bool) -> bytes:
    state.monitor.flush()
    only = None if state.settings.open_metrics or state.may_see_all(viewer) else viewer
    snapshot = _Snapshot([*_of_requests(state, only), *_of_tenants(state, only), *_of_server(state, only, ready)])
    return await asyncio.to_thread(generate_latest, snapshot)


def _of_requests(state: ServerState, only: Tenant | None) -> Iterator[Metric]:
    used = state.monitor.all_series(only)
    yield _counter(
        "requests",
        "Requests that have ended, by ODLA status.",
        {(*key, status.wire_name): count for key, series in used.items() for status, count in series.requests.items()},
        (*_BY_USE, "status"),
    )
    cancelled = {key: series.cancelled for key, series in used.items() if series.cancelled}
    yield _counter("cancelled_requests", "Requests whose caller stopped waiting.", cancelled, _BY_USE)
    latencies = {key: series.latency for key, series in used.items()}
    yield _histogram("request_seconds", "From a successful request's arrival to its reply.", latencies, _BY_USE)
    waits = {key: series.queue for key, series in used.items()}
    yield _histogram("queue_seconds", "How long each job waited for the device.", waits, _BY_USE)
    charges = {key: series.device_seconds for key, series in used.items() if series.device_seconds}
    yield _counter("device_seconds", "Device time that was charged.", charges, _BY_USE)
    # A run's size tells of other tenants no more than a model's statistics do, which its callers may read.
    batches: dict[_Labels, Histogram] = {
        (target, uploader) if uploader else (target,): sizes
        for (target, uploader), sizes in state.monitor.batches.items()
        if only is None
        or (uploader == only.name if uploader else target in state.models.repository.entries and only.may_call(target))
    }
    yield _histogram("batch_size", "Rows in each run.", batches, ("target", "tenant"))


def _of_tenants(state: ServerState, only: Tenant | None) -> Iterator[Metric]:
    tenants: dict[_Labels, Tenant] = {(tenant.name,): tenant for tenant in ([only] if only else state.tenants)}
    for name, meaning, read in (
        ("weight", "Its share of device time, against the other tenants'.", lambda each: each.policy.weight),
        ("queued_requests", "Its requests that wait for a device now.", state.scheduler.queued),
        ("memory_bytes", "What its tensors and uploads hold.", lambda each: each.memory_bytes),
        ("memory_quota_bytes", "What they may hold, if it has a quota.", lambda each: each.policy.memory),
        (
            "quarantines",
            "Targets that are barred to it now.",
            lambda each: len(state.scheduler.quarantine.barred(each)),
        ),
    ):
        values = {key: value for key, tenant in tenants.items() if (value := read(tenant)) is not None}
        yield _gauge(f"tenant_{name}", meaning, values, ("tenant",))


def _of_server(state: ServerState, only: Tenant | None, is_ready: bool) -> Iterator[Metric]:
    yield _gauge("build_info", "The server's version.", {(__version__,): 1}, ("version",))
    yield _gauge("ready", "1 while the server is ready.", {(): is_ready})
    yield _gauge("queued_requests", "Requests that wait for a device now.", {(): state.scheduler.queued(only)})
    workers = {(worker["name"],): worker for worker in state.workers.in_use()}
    ready = {key: worker["ready"] for key, worker in workers.items()}
    yield _gauge("worker_ready", "1 while the device's worker serves.", ready, _BY_DEVICE)
    restarts = {key: worker["worker_restarts"] for key, worker in workers.items()}
    yield _counter("worker_restarts", "Deaths of the device's worker.", restarts, _BY_DEVICE)
    budgets = {(name,): budget for name, budget in state.workers.budgets().items()}
    capacities = {key: budget.capacity for key, budget in budgets.items()}
    yield _gauge("memory_budget_bytes", "What models and resident tensors may hold.", capacities, _BY_DEVICE)
    if only is not None:  # the rest would tell what other tenants do
        return
    used = {key: budget.used for key, budget in budgets.items()}
    yield _gauge("memory_bytes", "What models and resident tensors hold.", used, _BY_DEVICE)
    yield _gauge("bytes_in_flight", "What counts against max_bytes_in_flight now.", {(): state.in_flight.total})
    evictions = sum(budget.evictions for budget in budgets.values())
    yield _counter("evictions", "Models, tensors and caches evicted to make room.", {(): evictions})
    busy = {key: worker["device_seconds"] or 0.0 for key, worker in workers.items()}
    yield _counter("worker_busy_seconds", "Time that the worker spent on runs.", busy, _BY_DEVICE)
    faults = {(kind,): count for kind, count in (dict.fromkeys(_FAULTS, 0) | state.monitor.faults.counts).items()}
    yield _counter("faults", "Worker deaths, hangs, quarantines, failed loads and the like.", faults, ("kind",))
    yield from _process.collect()


def _counter(name: str, meaning: str, values: Mapping[_Key, float], labels: _Labels = ()) -> Metric:
    family = CounterMetricFamily(f"tensorpier_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(_encodable(key), value)
    return family


def _gauge(name: str, meaning: str, values: Mapping[_Key, float], labels: _Labels = ()) -> Metric:
    family = GaugeMetricFamily(f"tensorpier_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(_encodable(key), value)
    return family


def _histogram(name: str, meaning: str, values: Mapping[_Key, Histogram], labels: _Labels) -> Metric:
    family = HistogramMetricFamily(f"tensorpier_{name}", meaning, labels=labels)
    for key, histogram in values.items():
        if any(histogram.counts):
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric(_encodable(key), buckets, histogram.total)
    return family


def _encodable(values: _Labels) -> list[str]:
    """A model is named after its file, whose name need not be UTF-8."""
    return [value.encode(errors="backslashreplace").decode() for value in values]
