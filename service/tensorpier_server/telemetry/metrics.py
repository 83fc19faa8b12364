"""`/metrics`: the monitor's counters and the state of the workers, with a bounded number of series."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from prometheus_client import ProcessCollector, generate_latest

from tensorpier.protocol import __version__
from tensorpier_server.telemetry.monitor import NO_TARGET, OTHER_UPLOADS, UNKNOWN
from tensorpier_server.telemetry.series import ROWS, SECONDS, Histogram, Kind, Series
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.telemetry.text_format import Labels, counter, gauge, histogram
from tensorpier_server.tenants.pacing import collect
from tensorpier_server.tenants.tenant import Tenant

# In a scrape of all tenants, so many get series of their own. The rest are added up under the labels below.
MAX_COUNTED_PAIRS = 4096  # of tenant and target, in the counters
MAX_TIMED_PAIRS = 512  # in the histograms of seconds, whose series are 20 times as many
MAX_POOLED_TARGETS = 64  # in those histograms, under OTHER_TENANTS
MAX_SIZED_UPLOADS = 128  # in the histogram of batch sizes
OTHER_TARGETS = "(other targets)"
OTHER_TENANTS = "(other tenants)"

# Only a target whose name another had first is given its kind.
_BY_USE = ("target", "tenant", "kind")
_BY_DEVICE = ("device",)
# Each is listed from the start, as Prometheus sees no increase in a series that begins at 1.
_FAULTS = (
    *("worker_death", "failed_start", "frontend_death", "hang"),
    *("offence", "quarantine", "failed_load", "internal_error"),
)
_process = ProcessCollector(namespace="tensorpier", registry=None)


async def exposition(state: ServerState, viewer: Tenant, ready: bool) -> bytes:
    state.monitor.flush()
    only = None if state.settings.open_metrics or state.may_see_all(viewer) else viewer
    families = (_of_server(state, only, ready), _of_tenants(state, only), _of_requests(state, only))
    pieces = await collect(itertools.chain(*families, _of_batches(state, only)))
    if only is None:
        pieces += await asyncio.to_thread(_of_processes, sorted(state.frontend_pids))
    return b"".join(pieces)


def _labelled(used: list[Series], bounded: bool) -> Iterator[tuple[Series, Labels, Labels, bool]]:
    """Each series, with its labels in the counters and in the histograms, and whether the latter are its alone.

    The labels depend only on what came into use before it. So they never change, and no counter falls.
    """
    pairs, pooled, taken = 0, dict[str, Kind](), set[Labels]()
    for series in used:
        counted = timed = own = _unique((series.name, series.tenant), series.kind, taken)
        if bounded and series.name not in (NO_TARGET, UNKNOWN):  # which have no histograms
            pairs += 1
            if pairs > MAX_COUNTED_PAIRS:
                counted = OTHER_TARGETS, series.tenant
            if pairs > MAX_TIMED_PAIRS:
                if len(pooled) < MAX_POOLED_TARGETS and series.kind is not Kind.UPLOAD:
                    pooled.setdefault(series.name, series.kind)
                timed = series.name if pooled.get(series.name) is series.kind else OTHER_TARGETS, OTHER_TENANTS
        yield series, counted, timed, timed is own


def _unique(labels: Labels, kind: Kind, taken: set[Labels]) -> Labels:
    if labels in taken:
        return *labels, *[""] * (2 - len(labels)), kind
    taken.add(labels)
    return labels


def _of_requests(state: ServerState, only: Tenant | None) -> Iterator[bytes | None]:
    requests, cancelled, charges, prompts, generated = (defaultdict[Labels, float](float) for _ in range(5))
    latencies, waits = (defaultdict[Labels, Histogram](lambda: Histogram(SECONDS)) for _ in range(2))
    for series, counted, timed, is_own in _labelled(state.monitor.all_series(only), bounded=only is None):
        for status, count in series.requests.items():
            requests[status.wire_name, *counted] += count
        if series.cancelled:
            cancelled[counted] += series.cancelled
        if series.device_seconds:
            charges[counted] += series.device_seconds
        if series.prompt_tokens or series.generated_tokens:
            prompts[counted] += series.prompt_tokens
            generated[counted] += series.generated_tokens
        for histograms, own in ((latencies, series.latency), (waits, series.queue)):
            if own and is_own:
                histograms[timed] = own
            elif own:
                histograms[timed].merge(own)
        yield None
    yield from counter("requests", "Requests that have ended, by ODLA status.", requests, ("status", *_BY_USE))
    yield from counter("cancelled_requests", "Requests whose caller stopped waiting.", cancelled, _BY_USE)
    yield from histogram("request_seconds", "From a successful request's arrival to its reply.", latencies, _BY_USE)
    yield from histogram("queue_seconds", "How long each job waited for the device.", waits, _BY_USE)
    yield from counter("device_seconds", "Device time that was charged.", charges, _BY_USE)
    yield from counter("prompt_tokens", "Tokens of the texts that models were given.", prompts, _BY_USE)
    yield from counter("generated_tokens", "Tokens that models generated.", generated, _BY_USE)


def _of_batches(state: ServerState, only: Tenant | None) -> Iterator[bytes | None]:
    batches, uploads = defaultdict[Labels, Histogram](lambda: Histogram(ROWS)), 0
    taken: set[Labels] = set()
    for (target, kind, uploader), sizes in state.monitor.batches.copy().items():
        if not uploader:
            # A batch's size tells of other tenants no more than a model's statistics do, which its callers may read.
            if only is None or (
                kind is Kind.MODEL and target in state.models.repository.entries and only.may_call(target)
            ):
                batches[_unique((target,), kind, taken)] = sizes
        elif only is None or uploader == only.name:
            uploads += 1
            batches[(target, uploader) if uploads <= MAX_SIZED_UPLOADS else (OTHER_UPLOADS, OTHER_TENANTS)].merge(sizes)
        yield None
    yield from histogram("batch_size", "Rows in each run.", batches, _BY_USE)


def _of_tenants(state: ServerState, only: Tenant | None) -> Iterator[bytes | None]:
    tenants, scheduler = [only] if only else list(state.tenants), state.scheduler
    for name, meaning, read in (
        ("weight", "Its share of device time, against the other tenants'.", lambda each: each.policy.weight),
        ("queued_requests", "Its requests that wait for a device now.", scheduler.queued),
        ("memory_bytes", "What its tensors and uploads hold.", lambda each: each.memory_bytes),
        ("memory_quota_bytes", "What they may hold, if it has a quota.", lambda each: each.policy.memory),
        ("quarantines", "Targets that are barred to it now.", lambda each: len(scheduler.quarantine.barred(each))),
    ):
        values: dict[Labels, float] = {}
        for tenant in tenants:
            if (value := read(tenant)) is not None:
                values[(tenant.name,)] = value
            yield None
        yield from gauge(f"tenant_{name}", meaning, values, ("tenant",))


def _of_server(state: ServerState, only: Tenant | None, is_ready: bool) -> Iterator[bytes]:
    yield from gauge("build_info", "The server's version.", {(__version__,): 1}, ("version",))
    yield from gauge("ready", "1 while the server is ready.", {(): is_ready})
    yield from gauge("queued_requests", "Requests that wait for a device now.", {(): state.scheduler.queued(only)})
    workers = {(worker["name"],): worker for worker in state.workers.in_use()}
    ready = {key: worker["ready"] for key, worker in workers.items()}
    yield from gauge("worker_ready", "1 while the device's worker serves.", ready, _BY_DEVICE)
    restarts = {key: worker["worker_restarts"] for key, worker in workers.items()}
    restarts |= {(each.device.name,): each.restarts for each in state.workers.for_ops}
    yield from counter("worker_restarts", "Deaths of a device's or a user op's worker.", restarts, _BY_DEVICE)
    count = state.frontend_count
    yield from gauge("frontends", "Front ends that the server should have.", {(): count})
    yield from gauge("frontends_up", "Front ends that serve.", {(): len(state.frontend_pids) if count > 1 else 1})
    deaths = state.monitor.faults.counts["frontend_death"]
    yield from counter("frontend_restarts", "Front-end processes that ended and were replaced.", {(): deaths})
    budgets = {(name,): budget for name, budget in state.workers.budgets().items()}
    capacities = {key: budget.capacity for key, budget in budgets.items()}
    yield from gauge("memory_budget_bytes", "What models and resident tensors may hold.", capacities, _BY_DEVICE)
    if only is not None:  # the rest would tell what other tenants do
        return
    used = {key: budget.used for key, budget in budgets.items()}
    yield from gauge("memory_bytes", "What models and resident tensors hold.", used, _BY_DEVICE)
    yield from gauge("bytes_in_flight", "What counts against max_bytes_in_flight now.", {(): state.in_flight.total})
    evictions = sum(budget.evictions for budget in budgets.values())
    yield from counter("evictions", "Models, tensors and caches evicted to make room.", {(): evictions})
    busy = {key: worker["device_seconds"] or 0.0 for key, worker in workers.items()}
    yield from counter("worker_busy_seconds", "Time that the worker spent on runs.", busy, _BY_DEVICE)
    faults = {(kind,): count for kind, count in (dict.fromkeys(_FAULTS, 0) | state.monitor.faults.counts).items()}
    yield from counter("faults", "Worker deaths, hangs, quarantines, failed loads and the like.", faults, ("kind",))


def _of_processes(frontend_pids: list[int]) -> list[bytes]:
    """The engine's process and the front ends'. It reads /proc and lists every open file, so it belongs in a thread."""
    figures = defaultdict[str, dict[Labels, float]](dict)
    for pid in frontend_pids:
        for family in ProcessCollector(pid=partial(str, pid), registry=None).collect():  # nothing if it has just ended
            figures[family.name][(str(pid),)] = family.samples[0].value
    pieces = [generate_latest(_process)]
    for write, name, meaning in (
        (counter, "cpu_seconds", "CPU time of a front end's process."),
        (gauge, "resident_memory_bytes", "Memory of a front end's process."),
        (gauge, "open_fds", "Open files and connections of a front end's process."),
    ):
        pieces += write(f"frontend_{name}", meaning, figures[f"process_{name}"], ("pid",))
    return pieces
