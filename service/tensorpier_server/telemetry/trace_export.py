"""Turns an ended request's timeline into OpenTelemetry spans, which the SDK's thread sends to a collector."""

import asyncio
import logging
import threading
import time

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tensorpier.protocol import __version__, headers
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.statuses import OdlaStatus
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY
from tensorpier_server.tenants.timeline import Attributes, Span, Timeline

_FLUSH_SECONDS = 3.0  # a dead collector must not hold a shutdown up
_LONGEST_MESSAGE = 500
_REPEAT_SECONDS = 600.0
_W3C = TraceContextTextMapPropagator()

log = logging.getLogger(__name__)


class _SdkLog(logging.Handler):
    """Passes the SDK's complaints to the server's log, each at most once in `_REPEAT_SECONDS`.

    While a collector is down, the SDK has several for every batch of spans.
    """

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}  # by the line of the SDK that complains

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace."):  # about a caller's malformed header
            return
        if (now := time.monotonic()) < self._quiet_until.get(place := (record.pathname, record.lineno), now):
            return
        self._quiet_until[place] = now + _REPEAT_SECONDS
        if record.name == "opentelemetry.util.re":  # its text repeats the header, which usually holds a key
            log.warning("traces: a header in an OTEL_*_HEADERS variable is left out, as it is not NAME=VALUE")
        else:
            log.warning("traces: %s%s", record.getMessage(), f" {record.exc_info[1]!r}" if record.exc_info else "")


class TraceExporter:
    """The server's one tracer. The SDK reads the sampler, the endpoint and the rest from its own variables."""

    def __init__(self, over_grpc: bool) -> None:
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_SdkLog()], False
        resource = Resource.create({SERVICE_VERSION: __version__})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "tensorpier"}))
        # It is not made the global provider, which FastAPI would use for second spans of its own routes.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(GrpcExporter() if over_grpc else HttpExporter()))
        self._tracer = self._provider.get_tracer("tensorpier", __version__)

    def export(
        self, context: RequestContext, timeline: Timeline, target: str, error: OdlaError | None, ended: float
    ) -> str:
        """Returns the trace's id, or "" if the sampler has dropped it."""
        epoch = time.time() - time.perf_counter()

        def nanoseconds(moment: float) -> int:
            return int((epoch + min(max(moment, context.opened_at), ended)) * 1e9)

        carrier = {headers.TRACEPARENT: context.traceparent, headers.TRACESTATE: context.tracestate}
        parent = _W3C.extract(carrier, Context())
        name = context.operation or context.frontend
        root = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=nanoseconds(0.0))
        if not root.is_recording():
            return ""
        root.set_attributes(_attributes_of(context, timeline, target, error))
        if error is not None:
            root.set_status(StatusCode.ERROR, str(error)[:_LONGEST_MESSAGE].encode(errors="replace").decode())
        inside: dict[Span | None, Context] = {None: set_span_in_context(root, parent)}
        for span in timeline.spans:
            start = nanoseconds(span.start)
            child = self._tracer.start_span(
                span.name, inside[span.parent], attributes=span.attributes, start_time=start
            )
            if span.failure:
                child.set_status(StatusCode.ERROR, span.failure)
            child.end(nanoseconds(span.end))
            inside[span] = set_span_in_context(child, parent)
        root.end(nanoseconds(ended))
        return format_trace_id(root.get_span_context().trace_id)

    async def close(self) -> None:
        """Send the spans that still wait."""
        (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)


def _attributes_of(context: RequestContext, timeline: Timeline, target: str, error: OdlaError | None) -> Attributes:
    attributes: Attributes = {
        "tensorpier.request_id": context.id,
        "tensorpier.target": target,
        "tensorpier.status": (OdlaStatus.SUCCESS if error is None else error.status).wire_name,
    }
    if context.caller is not NOBODY:
        attributes |= {"tensorpier.tenant": context.caller.tenant.name, "tensorpier.client": context.caller.client}
    if timeline.version:
        attributes["tensorpier.version"] = timeline.version
    if timeline.jobs:
        attributes["tensorpier.queue_seconds"] = timeline.queue_seconds
        attributes["tensorpier.device_seconds"] = timeline.device_seconds
    if timeline.dropped_spans:
        attributes["tensorpier.dropped_spans"] = timeline.dropped_spans
    if error is not None:
        attributes["error.type"] = error.status.wire_name
    if context.frontend == "http":
        method, _, route = context.operation.partition(" ")
        attributes |= {"http.request.method": method, "url.path": context.route[:_LONGEST_MESSAGE]}
        return attributes | ({"http.route": route} if route else {})
    return attributes | {"rpc.system.name": context.frontend, "rpc.method": context.operation}
