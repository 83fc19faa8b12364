"""Counts each request once, when it ends, and each job's time in the queue and on the device."""

import logging
import time
from collections import Counter, defaultdict

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.common.tracing import Trace
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.scheduler.requests import Meter
from tensorpier_server.spec.jobs import Target
from tensorpier_server.telemetry.activity import Activities
from tensorpier_server.telemetry.faults import Faults
from tensorpier_server.telemetry.series import ROWS, Histogram, Series
from tensorpier_server.tenants.tenant import Caller, Tenant

# Label values for what has no name of the operator's choosing.
UNKNOWN = "(unknown)"
NO_TARGET = "(none)"
COMPUTATIONS = "(computations)"
OTHER_UPLOADS = "(other uploads)"
MAX_UPLOAD_NAMES = 16  # for each tenant

# ODLA has no status for a caller that stopped waiting. This is the nearest, and what a gRPC deadline gives.
CANCELLED = Cause.TIMEOUT.error("the caller stopped waiting")
# The operator should hear of these even without an access log.
_ALWAYS_LOGGED = (Cause.INTERNAL, Cause.WORKER_LOST)
_SUCCESS = OdlaStatus.SUCCESS

log = logging.getLogger(__name__)


class Monitor(Meter):
    def __init__(self, models: Catalogue, ops: OpCatalogue, access_log: bool, own_host: bool) -> None:
        """With `own_host`, host ops have a worker apart, and take no share of a device."""
        self.access_log = access_log
        self.started_at = time.monotonic()
        self.batches: dict[str, Histogram] = {}  # by target
        self.activities = Activities()
        self.faults = Faults()
        self._own_host = own_host
        self._models = models
        self._ops = ops
        self._by_tenant: defaultdict[str, dict[str, Series]] = defaultdict(dict)
        self._upload_names: Counter[str] = Counter()  # by tenant

    def series_of(self, only: Tenant | None) -> dict[tuple[str, str], Series]:
        """By tenant and target: everyone's, or one tenant's."""
        return {
            (tenant, target): series
            for tenant, own in self._by_tenant.items()
            if only is None or tenant == only.name
            for target, series in own.items()
        }

    def end(self, trace: Trace, error: OdlaError | None = None) -> None:
        """Only the first call for a request counts."""
        if trace.ended:
            return
        trace.ended = True
        if trace.is_probe and (error is None or error.cause is not Cause.UNAUTHENTICATED):
            return
        now, caller = time.monotonic(), trace.caller
        seconds = now - trace.began
        series = self._series_asked_for(trace)
        series.requests[_SUCCESS if error is None else error.status] += trace.count
        series.cancelled += error is CANCELLED
        if caller is not None and (trace.model or trace.op):
            activity = self.activities.of(caller, now)
            step = activity.step_at(now)
            step.requests += trace.count
            if error is None:  # refusals are quick, and would flatter an overloaded server
                series.latency.add(seconds, trace.count)
                series.recent.append(sample := (now, seconds))
                activity.latencies.append(sample)
            else:
                step.failures += 1
        if self.access_log or (error is not None and error.cause in _ALWAYS_LOGGED):
            _log_request(trace, series.name, error, seconds)

    # What the scheduler calls

    def waited(self, caller: Caller, target: Target, seconds: float) -> None:
        self._series_of(caller.tenant, target.name).queue.add(seconds)
        now = time.monotonic()
        self.activities.of(caller, now).waits.append((now, seconds))

    def charged(self, caller: Caller, target: Target, seconds: float) -> None:
        self._series_of(caller.tenant, target.name).device_seconds += seconds
        if not (self._own_host and target.on_host):
            now = time.monotonic()
            self.activities.of(caller, now).charge(seconds, now)

    def ran(self, caller: Caller, target: Target, rows: int) -> None:
        name = self._series_of(caller.tenant, target.name).name
        (self.batches.get(name) or self.batches.setdefault(name, Histogram(ROWS))).add(rows)

    # Keeping the names bounded

    def _series_asked_for(self, trace: Trace) -> Series:
        if trace.caller is None:
            return self._series(UNKNOWN, NO_TARGET)
        tenant, name = trace.caller.tenant, trace.model
        if trace.op:
            op = self._ops.get(trace.op)
            return self._series(tenant.name, UNKNOWN if op is None else op.name)
        if not name:
            return self._series(tenant.name, NO_TARGET)
        if self._models.uploads.find(tenant, name) is not None:
            return self._series_of(tenant, name)
        # A tenant must not learn from its own metrics whether a model that is barred to it exists.
        if name in self._models.repository.entries and tenant.may_call(name):
            return self._series(tenant.name, name)
        return self._series(tenant.name, COMPUTATIONS if is_computation_id(name) else UNKNOWN)

    def _series_of(self, tenant: Tenant, name: str) -> Series:
        """For a target that exists, or did when its job was queued."""
        if (found := self._by_tenant[tenant.name].get(name)) is not None:
            return found
        if is_computation_id(name):
            return self._series(tenant.name, COMPUTATIONS)
        if name and name not in self._models.repository.entries and self._ops.get(name) is None:
            if self._upload_names[tenant.name] >= MAX_UPLOAD_NAMES:
                return self._series(tenant.name, OTHER_UPLOADS)
            self._upload_names[tenant.name] += 1
        return self._series(tenant.name, name or NO_TARGET)

    def _series(self, tenant: str, target: str) -> Series:
        own = self._by_tenant[tenant]
        return own.get(target) or own.setdefault(target, Series(target))


def _log_request(trace: Trace, target: str, error: OdlaError | None, seconds: float) -> None:
    caller, status = trace.caller, (_SUCCESS if error is None else error.status).wire_name
    fields = {
        "request_id": trace.id,
        "door": trace.frontend,
        "route": trace.route[:200],
        "tenant": caller and caller.tenant.name,
        "client": caller and caller.client,
        "target": target,
        "status": status,
        "seconds": round(seconds, 6),
        "error": None if error is None else str(error),
        "fault": "internal_error" if error is not None and error.cause is Cause.INTERNAL else None,
    }
    log.log(
        logging.ERROR if error is not None and error.cause in _ALWAYS_LOGGED else logging.INFO,
        "%s %s from %s: %s in %.1f ms%s",
        *(trace.frontend, quoted(trace.route), caller.label if caller else "a stranger", status, seconds * 1e3),
        "" if error is None else f": {quoted(str(error), 500)}",
        extra={"fields": fields},
    )
