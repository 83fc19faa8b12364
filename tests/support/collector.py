"""An OTLP receiver on loopback, for both protocols, made of OpenTelemetry's own messages and service stub."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from tests.support.server import wait_until


class Span(NamedTuple):
    message: object
    resource: dict
    attributes: dict
    children: list

    @property
    def name(self):
        return self.message.name

    def outline(self):
        """Its descendants' names, nested."""
        return [(child.name, child.outline()) if child.children else child.name for child in self.children]

    def walk(self):
        return [self, *(each for child in self.children for each in child.walk())]


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _attributes(owner):
    return {pair.key.removeprefix("tensorpier."): _plain(pair.value) for pair in owner.attributes}


class Collector(stubs.TraceServiceServicer):
    def __init__(self, http_status=200):
        self.spans, collector = [], self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(http_status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http, self._grpc = http.server.HTTPServer(("127.0.0.1", 0), Handler), grpc.server(ThreadPoolExecutor(1))
        stubs.add_TraceServiceServicer_to_server(self, self._grpc)
        self._ports = {"http/protobuf": self._http.server_port, "grpc": self._grpc.add_insecure_port("127.0.0.1:0")}

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def variables(self, protocol, **more):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            **more,
        }

    def Export(self, request, _):
        for each in request.resource_spans:
            messages = [span for scope in each.scope_spans for span in scope.spans]
            self.spans += [Span(span, _attributes(each.resource), _attributes(span), []) for span in messages]
        return pb.ExportTraceServiceResponse()

    def request(self, request_id):
        """The tree of one request's spans, whose root is sent last."""
        (root,) = wait_until(lambda: [span for span in self.spans if span.attributes.get("request_id") == request_id])
        return self._tree(root)

    def _tree(self, span):
        place = span.message.trace_id, span.message.span_id
        children = [each for each in self.spans if (each.message.trace_id, each.message.parent_span_id) == place]
        return span._replace(children=list(map(self._tree, children)))
