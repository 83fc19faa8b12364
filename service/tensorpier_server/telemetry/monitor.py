"""The server's counters, by tenant and target. The scheduler reports each job's queue time and device time here."""

import math
import time
from collections import Counter, defaultdict

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.leased_uploads import is_leased_name
from tensorpier_server.scheduler.requests import Meter
from tensorpier_server.spec.jobs import Target
from tensorpier_server.telemetry.activity import Activities
from tensorpier_server.telemetry.faults import Faults
from tensorpier_server.telemetry.series import ROWS, Histogram, Kind, Series
from tensorpier_server.telemetry.usage_buffer import UsageBuffer
from tensorpier_server.tenants.tenant import Caller, Tenant

# Label values for what has no name of the operator's choosing.
UNKNOWN = "(unknown)"
NO_TARGET = "(none)"
COMPUTATIONS = "(computations)"
OTHER_UPLOADS = "(other uploads)"
MAX_UPLOAD_NAMES = 16  # for each tenant
_FLUSH_SECONDS = 0.1
_FLUSH_PAIRS = 64  # of caller and target; this bounds the time that one flush takes


class Monitor(Meter):
    """Holds the counters behind /metrics and the live view. Clients cannot grow their number without bound."""

    def __init__(self, own_host: bool) -> None:
        """With `own_host`, host ops have a worker apart, and take no share of a device."""
        self.started_at = time.perf_counter()
        # Batch sizes, by the target's name and kind, and the tenant that uploaded it, or "".
        self.batches: defaultdict[tuple[str, Kind, str], Histogram] = defaultdict(lambda: Histogram(ROWS))
        self.activities = Activities()
        self.faults = Faults()
        self.usage = UsageBuffer()
        self._own_host = own_host
        self._by_tenant: defaultdict[str, dict[tuple[str, Kind], Series]] = defaultdict(dict)
        self._in_order: list[Series] = []
        self._upload_names: Counter[str] = Counter()  # by tenant
        # The scheduler's reports since the last flush.
        self._waits: defaultdict[tuple[Caller, Target], list[tuple[float, float]]] = defaultdict(list)
        self._charges: defaultdict[tuple[Caller, Target], float] = defaultdict(float)
        self._batch_sizes: defaultdict[tuple[Tenant, Target], list[int]] = defaultdict(list)
        self._flush_at = self.started_at

    def all_series(self, only: Tenant | None) -> list[Series]:
        """Everyone's, or one tenant's, in order of first use. None is ever removed."""
        return list(self._in_order if only is None else self._by_tenant[only.name].values())

    def series(self, tenant: str, target: str, kind: Kind = Kind.OTHER) -> Series:
        own = self._by_tenant[tenant]
        if (series := own.get((target, kind))) is None:
            series = own[target, kind] = Series(tenant, target, kind)
            self._in_order.append(series)
        return series

    def upload_series(self, tenant: str, name: str) -> Series:
        """A tenant names its uploads, so those after its first few share one series, as do all leased ones."""
        if (name, Kind.UPLOAD) not in self._by_tenant[tenant]:
            if self._upload_names[tenant] >= MAX_UPLOAD_NAMES or is_leased_name(name):
                return self.series(tenant, OTHER_UPLOADS)
            self._upload_names[tenant] += 1
        return self.series(tenant, name, Kind.UPLOAD)

    def takes_a_share(self, target: Target) -> bool:
        """Whether the time that it is charged is a device's. A Python model is charged no other."""
        return bool(target.is_model and target.pool) or not (self._own_host and target.on_host)

    def flush(self) -> None:
        """Add what the scheduler has reported to the counters. Call it before reading them."""
        now = time.perf_counter()
        then, self._flush_at = min(now, self._flush_at), now + _FLUSH_SECONDS
        for (caller, target), waits in self._waits.items():
            self.series_of(caller.tenant.name, target).queue.add_each(seconds for _, seconds in waits)
            self.activities.of(caller, then).waits.extend(waits)
        for (caller, target), seconds in self._charges.items():
            self._charge(caller, target, seconds, then)
        for (tenant, target), sizes in self._batch_sizes.items():
            series = self.series_of(tenant.name, target)
            self.batches[series.name, series.kind, tenant.name if target.uploaded else ""].add_each(sizes)
        for reports in (self._waits, self._charges, self._batch_sizes):
            reports.clear()

    # The scheduler's `Meter`. These run before a response leaves, so they only buffer what `flush` then counts.

    def waited(self, caller: Caller, target: Target, seconds: float) -> None:
        if (now := time.perf_counter()) > self._flush_at or len(self._waits) > _FLUSH_PAIRS:
            self.flush()
        self._waits[caller, target].append((now, seconds))
        self.usage.now(self.series_of(caller.tenant.name, target)).queue_seconds += seconds

    def charged(self, caller: Caller, target: Target, seconds: float, started: float = math.inf) -> None:
        self.usage.now(self.series_of(caller.tenant.name, target)).device_seconds += seconds
        if (now := time.perf_counter()) > self._flush_at or len(self._charges) > _FLUSH_PAIRS:
            self.flush()
        if now - started > _FLUSH_SECONDS:  # a sum would lose when it ran
            self._charge(caller, target, seconds, now, started)
        else:
            self._charges[caller, target] += seconds

    def ran(self, caller: Caller, target: Target, rows: int) -> None:
        self._batch_sizes[caller.tenant, target].append(rows)

    def used_tokens(self, caller: Caller, target: Target, prompt: int, generated: int) -> None:
        """Counted at once, as finding a series costs no more than buffering would."""
        tenant = caller.tenant
        tenant.prompt_tokens += prompt
        tenant.generated_tokens += generated
        series = self.series_of(tenant.name, target)
        series.prompt_tokens += prompt
        series.generated_tokens += generated
        used = self.usage.now(series)
        used.prompt_tokens += prompt
        used.generated_tokens += generated

    def _charge(self, caller: Caller, target: Target, seconds: float, now: float, started: float = math.inf) -> None:
        self.series_of(caller.tenant.name, target).device_seconds += seconds
        if self.takes_a_share(target):
            self.activities.of(caller, now).charge(seconds, now, started)

    def series_of(self, tenant: str, target: Target) -> Series:
        if target.uploaded:
            return self.upload_series(tenant, target.name)
        if not target.name or is_computation_id(target.name):
            return self.series(tenant, COMPUTATIONS if target.name else NO_TARGET)
        return self.series(tenant, target.name, Kind.MODEL if target.is_model else Kind.OP)
