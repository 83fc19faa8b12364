"""Counts and logs each request when it ends."""

import logging
import time
from collections.abc import Sequence

from tensorpier.protocol.computations import is_computation_id
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.settings import Settings
from tensorpier_server.telemetry.monitor import COMPUTATIONS, NO_TARGET, UNKNOWN
from tensorpier_server.telemetry.series import Kind, Series
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.telemetry.usage_buffer import CountedRequest
from tensorpier_server.tenants.request_context import CANCELLED, RequestContext
from tensorpier_server.tenants.tenant import NOBODY, Caller

# The operator should hear of these even without an access log.
_ALWAYS_LOGGED = (Cause.INTERNAL, Cause.WORKER_LOST)
_SUCCESS, _MODEL, _OP = OdlaStatus.SUCCESS, Kind.MODEL, Kind.OP

log = logging.getLogger(__name__)


def is_counted(context: RequestContext, error: OdlaError | None) -> bool:
    return not context.is_probe or (error is not None and error.cause is Cause.UNAUTHENTICATED)


def is_logged(settings: Settings, error: OdlaError | None) -> bool:
    return settings.access_log or (error is not None and error.cause in _ALWAYS_LOGGED)


class RequestRecorder:
    """Adds ended requests to the metrics, the live view, the access log and the traces."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._monitor = state.monitor

    def counting(self, context: RequestContext, model: str, op: str) -> CountedRequest:
        """For the engine, as usage counts only the requests that run work, and before their replies leave."""
        return CountedRequest(self._monitor.usage, self.series_of(context.caller, model, op), context)

    def record(self, context: RequestContext, error: OdlaError | None) -> None:
        if is_counted(context, error):
            self.record_all(context, error, (time.perf_counter() - context.opened_at,))

    def record_all(self, context: RequestContext, error: OdlaError | None, latencies: Sequence[float]) -> None:
        """For requests that have ended as this one has, one for each of `latencies`."""
        now, caller, count = time.perf_counter(), context.caller, len(latencies)
        series = self.series_of(caller, context.model, context.op)
        if error is None:
            series.requests[_SUCCESS] += count * context.stacked
            # Only successes have a latency: refusals are quick, and would flatter an overloaded server.
            if (context.model or context.op) and caller is not NOBODY:
                activity = self._monitor.activities.of(caller, now)
                activity.step_at(now).requests += count * context.stacked
                for seconds in latencies:
                    series.latency.add(seconds, context.stacked)
                    series.recent.append(sample := (now, seconds))
                    activity.latencies.append(sample)
        else:
            series.requests[error.status] += count
            series.cancelled += count * (error is CANCELLED)
            # With or without a target: a request that is refused at its headers may not have named one yet.
            if not (error is CANCELLED and caller is NOBODY):
                self._monitor.activities.failed(caller, count, now)
        trace_id = ""
        if (timeline := context.timeline) is not None:
            timeline.close(ended := context.opened_at + latencies[0])
            if self._state.traces is not None:
                trace_id = self._state.traces.export(context, timeline, series.name, error, ended)
        if is_logged(self._state.settings, error):
            for seconds in latencies:
                _log_request(context, series.name, error, seconds, trace_id)

    def series_of(self, caller: Caller, name: str, op_name: str) -> Series:
        """A client may name any target, so only those that exist get a series of their own."""
        monitor, models = self._monitor, self._state.models
        if caller is NOBODY:
            return monitor.series(UNKNOWN, NO_TARGET)
        tenant = caller.tenant
        if op_name:
            op = self._state.ops.label(op_name)
            return monitor.series(tenant.name, UNKNOWN) if op is None else monitor.series(tenant.name, op, _OP)
        if not name:
            return monitor.series(tenant.name, NO_TARGET)
        if models.uploads.find(tenant, name) is not None:
            return monitor.upload_series(tenant.name, name)
        # A tenant must not learn from its own metrics whether a model that is barred to it exists.
        if name in models.repository.entries and tenant.may_call(name):
            return monitor.series(tenant.name, name, _MODEL)
        return monitor.series(tenant.name, COMPUTATIONS if is_computation_id(name) else UNKNOWN)


def _log_request(context: RequestContext, target: str, error: OdlaError | None, seconds: float, trace_id: str) -> None:
    caller = None if context.caller is NOBODY else context.caller
    status = (_SUCCESS if error is None else error.status).wire_name
    fields = {
        "request_id": context.id,
        "door": context.frontend,
        "route": context.route[:200],
        "tenant": caller and caller.tenant.name,
        "client": caller and caller.client,
        "target": target,
        "status": status,
        "seconds": round(seconds, 6),
        "error": None if error is None else str(error),
        "fault": "internal_error" if error is not None and error.cause is Cause.INTERNAL else None,
    }
    details = []
    if (timeline := context.timeline) is not None and timeline.version:
        fields["version"] = timeline.version
        details.append(f"version {timeline.version}")
    if timeline is not None and timeline.jobs:
        for name, spent in ("queue", timeline.queue_seconds), ("device", timeline.device_seconds):
            fields[f"{name}_seconds"] = round(spent, 6)
            details.append(f"{name} {spent * 1e3:.1f} ms")
    if trace_id:
        fields["trace_id"] = trace_id
        details.append(f"trace {trace_id}")
    log.log(
        logging.ERROR if error is not None and error.cause in _ALWAYS_LOGGED else logging.INFO,
        "%s %s from %s: %s in %.1f ms%s%s",
        *(
            context.frontend,
            quoted(context.route),
            caller.label if caller else "an unknown caller",
            status,
            seconds * 1e3,
        ),
        f" ({', '.join(details)})" if details else "",
        "" if error is None else f": {quoted(str(error), 500)}",
        extra={"fields": fields},
    )
