"""What a request has beside its tensors: parameters, its place in a sequence, a period of usage, and headers."""

import re
from datetime import datetime

import msgspec
import pytest

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http import bodies, origins
from tensorpier_server.api.http.parameters import set_model_parameters
from tensorpier_server.telemetry import trace_export, usage_report
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras
from tensorpier_server.tenants.tenant import NOBODY
from tensorpier_server.tenants.timeline import Timeline
from tests.fuzz.mutations import fuzz, mutate_text, mutated_json
from tests.fuzz.readings import read_json
from tests.support.http_codec import in_pieces_of, parse

PARAMETERS = [
    {"sequence_id": 7, "sequence_start": True, "sequence_end": False, "timeout": 10**6, "priority": 1},
    {"sequence_id": "first", "colour": "red", "count": 3, "ratio": 0.5, "on": True, "list": [1, {"a": None}]},
]
WORDS = sorted({"keep", "stacked", "binary_data_output"}.union(*PARAMETERS))
TIMES = ["2026-03-01", "2026-03-01T10:20:30.5Z", "9999-12-31T23:59:59 01:00", "0001-01-01T00:00-23:59", "2026-W09-7"]
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def as_header(text):
    return text.encode(errors="surrogatepass")


@pytest.mark.parametrize("piece_bytes", [40, 4096])
def test_parameters(piece_bytes):
    def check(parameters):
        context, body = RequestContext(NOBODY, 0.0), b'{"inputs": [], "parameters": %b}' % parameters
        set_model_parameters(context, parse(body, bodies.InferRequest))
        extras, given = context.extras or RequestExtras(), read_json(body)["parameters"] or {}
        # As it goes to the engine's process, and to a Python model's.
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(extras), type=RequestExtras) == extras
        assert (extras.sequence_id or None) == (given.get("sequence_id") or None)
        assert extras.sequence_start == (str(given.get("sequence_start")).lower() in ("true", "1"))
        for name, value in extras.parameters.items():
            assert (read_json(value.encode()) if isinstance(given[name], list | dict) else value) == given[name]

    with in_pieces_of(piece_bytes):
        fuzz(lambda random: mutated_json(random, random.choice(PARAMETERS), WORDS), check, inputs=1500)


def test_the_times_of_a_period():
    def check(text):
        if (moment := usage_report._parse_time("since", text)) is not None:
            assert datetime.fromisoformat(written := usage_report._format_time(moment)).tzinfo
            assert usage_report._parse_time("since", written) == moment

    fuzz(lambda random: mutate_text(random, random.choice(TIMES), ["T", "Z", "24", "60", "00"]), check, inputs=2000)


def test_only_a_page_from_a_local_name_passes_for_the_servers_own():
    """A rebound page has one name in both headers."""
    pages = ["localhost:8000", "127.0.0.1:8000", "[::1]:8000", "app.localhost", "localhost.example.com"]
    local = re.compile(r"(?is)(.*@)?((.*\.)?localhost(\.localdomain)?\.?|[\d.]+)(:.*)?|.*\[.*|[^.]*")

    def check(page):
        headers = {b"origin": b"http://" + page, b"host": page}
        origins.require_allowed(headers, ["https://app.example"], on_loopback=True)
        origins.require_local_host(headers)
        assert local.fullmatch(page.decode("latin-1"))
        assert origins.cors_lines(headers, ["https://app.example"]) == b"vary: origin\r\n"

    words = ["@", "/", "?", "%", "localhost", "example.com"]
    fuzz(lambda random: as_header(mutate_text(random, random.choice(pages), words)), check, inputs=2000)


def test_trace_headers_join_the_callers_trace_or_start_another(monkeypatch):
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    monkeypatch.setattr(trace_export, "HttpExporter", lambda: sent)
    monkeypatch.setattr(trace_export, "BatchSpanProcessor", SimpleSpanProcessor)
    sent = InMemorySpanExporter()
    exporter = trace_export.TraceExporter(over_grpc=False)

    def spoiled(random):
        headers = [f"00-{TRACE}-00f067aa0ba902b7-01", "rojo=00f067aa0ba902b7,a@b=t61"]
        at = random.randrange(2)
        headers[at] = as_header(mutate_text(random, headers[at], ["ff", "0" * 32, "=", "@"])).decode("latin-1")
        return headers

    def check(headers):
        sent.clear()
        context = RequestContext(NOBODY, 0.0)
        context.traceparent, context.tracestate = headers
        trace = exporter.export(context, Timeline(is_traced=True), "model", None, 1.0)
        spans = sent.get_finished_spans()
        assert len(spans) == bool(trace)
        assert encode_spans(spans).SerializeToString() or not trace
        if not spans or spans[0].parent is None:
            raise Cause.BAD_REQUEST.error("the header is ignored, or asks for no trace")
        assert trace in headers[0]

    fuzz(spoiled, check, inputs=1000)
