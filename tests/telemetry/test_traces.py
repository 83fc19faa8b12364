"""Traces, the access log's times, and the request ids that tie both to a caller."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import format_span_id, format_trace_id

import tensorpier
from tensorpier_server import example
from tensorpier_server.scheduler.job_records import MOST_BATCH_SPANS
from tensorpier_server.telemetry.traces import exporter_from_environment
from tensorpier_server.tenants.timeline import MOST_SPANS
from tests.support import onnx_models, python_models
from tests.support.collector import Collector
from tests.support.either_client import KINDS, client_of
from tests.support.keyed_server import key_of
from tests.support.server import Server, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
INFER = "/v2/models/colours/infer"
ROW, LARGE = {"x": np.ones((1, 4), np.float32)}, {"x": np.ones((2**18, 4), np.float32)}
JOB = ["queue", "batch"]
CALLS = """
def execute(self, requests):
    return [reply(y_of(call("identity_fp32", x_of(request)).exec())) for request in requests]
"""
TWICE = """
def execute(self, requests):
    for sender in [request.get_response_sender() for request in requests]:
        sender.send(reply([1]))
        sender.send(reply([2]), FINAL)
"""
ENSEMBLE = """
platform: "ensemble"
input {name: "x" data_type: TYPE_FP32 dims: [-1, 4]}
output {name: "y" data_type: TYPE_FP32 dims: [-1, 4]}
ensemble_scheduling {
  step {model_name: "rows" input_map {key: "x" value: "x"} output_map {key: "y" value: "between"}}
  step {model_name: "identity_fp32" input_map {key: "x" value: "between"} output_map {key: "y" value: "y"}}
}
"""
tracer = TracerProvider(shutdown_on_exit=False).get_tracer("caller")


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module", params=[(1, "grpc"), (2, "http/protobuf")], ids=["one front end", "two"])
def traced(request, collector, tmp_path_factory):
    frontends, protocol = request.param
    models = tmp_path_factory.mktemp("traced")
    for name, built in {
        "rows": onnx_models.identity(shape=["batch", 4]),
        "identity_fp32": onnx_models.identity(),
        "spin": onnx_models.spin(),
        "scale/7/model": onnx_models.scale(7),
    }.items():
        onnx_models.save(built, models / f"{name}.onnx")
    python_models.write(models, "calls", CALLS)
    python_models.write(models, "twice", TWICE, python_models.DECOUPLED)
    (models / "chain/1").mkdir(parents=True)
    (models / "chain/config.pbtxt").write_text(ENSEMBLE)
    tenants = json.dumps({name: {"key": key_of(name), "admin": name == "ada"} for name in ("ada", "bob", "cyd")})
    flags = "--example", "--access-log", "--log-format=json", "--no-short-lane", f"--frontends={frontends}"
    with Server("--models", models, "--tenants", tenants, *flags, env=collector.variables(protocol)) as server:
        server.key = key_of("ada")
        yield server


def line_of(server, request_id):
    def find():
        lines = [json.loads(line) for line in server.log().split("\n")[:-1] if request_id in line]
        return [line for line in lines if "route" in line and line["request_id"] == request_id]

    (line,) = wait_until(find)
    return line


def parent_of(span):
    return span.message.trace_id.hex(), span.message.parent_span_id.hex()


def post(server, path=INFER, body=example.REQUEST, key=..., **headers):
    return server.http("POST", path, body, headers, key).headers["x-request-id"]


def test_an_http_request_joins_its_callers_trace(traced, collector):
    root = collector.request(request_id := post(traced, traceparent=TRACEPARENT, tracestate="vendor=1"))
    assert (parent_of(root), root.message.trace_state) == ((TRACE, PARENT), "vendor=1")
    assert (root.name, root.outline()) == ("POST /v2/models/{name}/infer", JOB)
    assert root.resource["service.name"] == "tensorpier"
    assert root.attributes.items() >= {"tenant": "ada", "target": "colours", "status": "ODLA_SUCCESS"}.items()
    queue, batch = (child.message for child in root.children)
    moments = [root.message.start_time_unix_nano, queue.start_time_unix_nano, queue.end_time_unix_nano]
    moments += [batch.start_time_unix_nano, batch.end_time_unix_nano, root.message.end_time_unix_nano]
    assert moments == sorted(moments)
    assert len(set(moments)) >= 4
    assert line_of(traced, request_id)["trace_id"] == TRACE


def test_so_does_a_stock_grpc_clients(traced, collector):
    tensor = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(ROW["x"])
    headers = {"authorization": f"Bearer {traced.key}", "traceparent": TRACEPARENT}
    headers["x-request-id"] = request_id = os.urandom(4).hex()
    with triton.InferenceServerClient(traced.address("grpc")) as client:
        client.infer("rows", [tensor], headers=headers)
    root = collector.request(request_id)
    assert (root.name, root.outline()) == ("inference.GRPCInferenceService/ModelInfer", JOB)
    assert parent_of(root) == (TRACE, PARENT)


@pytest.mark.parametrize(
    ("path", "key", "name", "status"),
    [
        ("/v1/embeddings", ..., "POST /v1/embeddings", "ODLA_FILE_NOT_EXIST"),
        ("/v2/repository/models/absent/load", ..., "POST /v2/repository/models/{name}/load", "ODLA_FILE_NOT_EXIST"),
        ("/anything", ..., "POST", "ODLA_FILE_NOT_EXIST"),
        (INFER, "a wrong secret", "POST /v2/models/{name}/infer", "ODLA_FAILURE"),
    ],
)
def test_a_failure_is_an_error_span_named_by_its_route(traced, collector, path, key, name, status):
    root = collector.request(post(traced, path, {"model": "absent", "input": "a"}, key, traceparent=TRACEPARENT))
    assert (root.name, root.attributes["status"], parent_of(root)) == (name, status, (TRACE, PARENT))
    assert root.message.status.code == root.message.status.STATUS_CODE_ERROR
    assert "secret" not in str(root)


@pytest.mark.parametrize("traceparent", ["", "junk", f"00-{'0' * 32}-{PARENT}-01", "é" * 5000, TRACEPARENT])
def test_a_malformed_header_costs_only_the_link(traced, collector, traceparent):
    root = collector.request(post(traced, traceparent=traceparent, tracestate="junk, é"))
    assert (root.outline(), bool(root.message.parent_span_id)) == (JOB, traceparent == TRACEPARENT)
    assert "junk" not in traced.log()


def test_health_checks_and_unsampled_callers_are_left_out(traced, collector):
    left_out = [post(traced, traceparent=f"00-{TRACE}-{PARENT}-00"), post(traced, "/v2/health/live", None)]
    assert "trace_id" not in line_of(traced, left_out[0])
    collector.request(post(traced))
    assert not [span for span in collector.spans if span.attributes.get("request_id") in left_out]


@pytest.mark.parametrize("kind", KINDS)
def test_the_sdk_passes_its_trace_on_and_gets_the_logs_id(traced, collector, door, kind):
    with client_of(kind, traced.url(door), traced.key) as pier, tracer.start_as_current_span("caller") as span:
        results = [pier.infer("rows", ROW), pier.infer("rows", LARGE), pier.run_op("topk", [ROW["x"]], {"k": 1})]
        results += [pier.infer("rows", ROW, keep=True), *pier.map("rows", [ROW, LARGE])]
        first, second = pier.stream("twice", python_models.flat(1))
        with client_of(kind, traced.url(door), traced.key, shared_memory=False) as remote:
            results.append(remote.infer("rows", {"x": np.tile(LARGE["x"], (2, 1))}))
        for inputs in ROW, LARGE:
            with pytest.raises(tensorpier.NotFoundError) as raised:
                pier.infer("absent", inputs)
            results.append(raised.value)
    assert first.request_id == second.request_id
    ids = [each.request_id for each in (*results, first)]
    assert len(set(ids)) == len(ids)
    assert {line_of(traced, each)["door"] for each in ids} == {door, "local"}
    caller = format_trace_id(span.context.trace_id), format_span_id(span.context.span_id)
    assert {parent_of(collector.request(each)) for each in ids} == {caller}


def test_the_access_log_has_the_version_and_the_times_that_the_caller_got(traced, door):
    with traced.client(door, key=traced.key) as pier:
        for model, inputs, version in ("scale", {"x": np.ones((1, 2), np.float32)}, "7"), ("chain", ROW, "1"):
            line = line_of(traced, (outputs := pier.infer(model, inputs)).request_id)
            assert line["version"] == version
            assert f"(version {version}, queue " in line["message"]
            assert line["queue_seconds"] == pytest.approx(outputs.queue_seconds, abs=2e-6)
            assert line["device_seconds"] == pytest.approx(outputs.device_seconds, abs=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_times_out_shows_where_it_was(traced, collector, door, kind):
    with client_of(kind, traced.url(door), traced.key) as pier:
        pier.status()
        with traced.device_held(), pytest.raises(tensorpier.DeadlineError) as raised:
            pier.infer("rows", ROW, timeout=0.5)
    assert collector.request(raised.value.request_id).outline() == ["queue"]
    line = line_of(traced, raised.value.request_id)
    assert line["queue_seconds"] > line["device_seconds"] == 0


def test_a_run_whose_caller_hangs_up_keeps_its_batch_and_its_time(traced, collector):
    def held():
        return [each for each in collector.spans[before:] if each.attributes.get("client") == "holder"]

    before = len(collector.spans)
    with traced.device_held():
        pass
    wait_until(lambda: len(held()) >= 2)
    trees = [collector.request(each.attributes["request_id"]) for each in held()]
    assert [tree for tree in trees if tree.outline() == JOB and tree.attributes["device_seconds"] > 0]


def test_each_step_has_a_span_around_its_queue_and_batch(traced, collector):
    def build(graph):
        x = graph.argument("x", np.float32)
        (shares,) = graph.run_op("softmax", [x], name="first")
        best, _ = graph.run_op("topk", [shares], {"k": 4}, name="second")
        return {"y": graph.infer("chain", {"x": best})["y"]}

    chain = [("step rows", JOB), ("step identity_fp32", JOB)]
    with traced.client("grpc", key=traced.key) as pier, pier.computation(build) as computation:
        assert collector.request(pier.infer("chain", ROW).request_id).outline() == chain
        ops, inner = collector.request(computation.run(ROW).request_id).children
        assert (ops.name, ops.attributes["steps"], ops.outline()[:2]) == ("step ops", ["first", "second"], JOB)
        assert (inner.name, inner.outline()) == ("step chain", chain)
        calls = collector.request(pier.infer("calls", python_models.flat(1)).request_id)
    assert {(span.name, span.attributes["target"]) for span in calls.children} == {
        (name, target) for name in JOB for target in ("calls", "identity_fp32")
    }


def test_a_long_computations_spans_are_bounded(traced, collector):
    def build(graph):
        x = graph.argument("x", np.float32)
        for _ in range(100):
            x = graph.infer("identity_fp32", {"x": x})["y"]
        return {"y": x}

    with traced.client("http", key=traced.key) as pier, pier.computation(build) as computation:
        root = collector.request(computation.run(ROW).request_id)
    assert (len(root.walk()) - 1, root.attributes["dropped_spans"]) == (MOST_SPANS, 300 - MOST_SPANS)


def test_a_shared_batch_tells_a_tenant_nothing_of_another(traced, collector):
    def infer(tenant, rows):
        with traced.client("http", key=key_of(tenant), name=f"client-of-{tenant}") as pier:
            return pier.infer("rows", {"x": np.ones((rows, 4), np.float32)}).request_id

    def run_together():
        with ThreadPoolExecutor() as threads, traced.device_held():
            sent = [threads.submit(infer, *each) for each in (("cyd", 1), ("cyd", 2), ("bob", 5))]
            traced.wait_for_queue(3)
        return [each.result() for each in sent]

    def shared():
        before = traced.statistics("rows")["execution_count"]
        ids = run_together()
        return traced.statistics("rows")["execution_count"] == before + 1 and ids

    first, second, bobs = map(collector.request, wait_until(shared))
    assert [tree.children[1].attributes["batch.tenant_rows"] for tree in (first, second, bobs)] == [3, 3, 5]
    assert "bob" not in str(first)
    assert "client-of-cyd" not in str(bobs)
    assert not any(span.message.links for span in bobs.walk())


@pytest.mark.parametrize("frontends", [1, 2])
def test_a_shutdown_sends_the_spans_that_wait(collector, frontends):
    variables = collector.variables("grpc", OTEL_BSP_SCHEDULE_DELAY="3600000", OTEL_SERVICE_NAME="ranking")
    with Server("--example", f"--frontends={frontends}", env=variables) as server:
        request_id = post(server)
    root = collector.request(request_id)
    assert (root.outline(), root.resource["service.name"]) == (JOB, "ranking")


def test_a_collector_that_refuses_is_logged_once_and_its_key_never():
    with Collector(http_status=401) as refusing:
        variables = refusing.variables("http/protobuf", OTEL_EXPORTER_OTLP_HEADERS="Authorization: Bearer secret")
        with Server("--example", env=variables) as server:
            for _ in range(5):
                refusing.request(post(server))
    complaints = [line for line in server.log().splitlines() if "WARNING" in line or "ERROR" in line]
    assert len(complaints) == 2, complaints
    assert "NAME=VALUE" in complaints[0]
    assert "401" in complaints[1]
    assert "secret" not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_holds_up_no_request_and_no_shutdown(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
        }
        with Server("--example", env=variables) as server:
            assert {server.http("POST", INFER, example.REQUEST).code for _ in range(1500)} == {200}
        assert server.process.returncode == 0
        assert len(server.log().splitlines()) < 40


@pytest.mark.slow
def test_a_generation_has_few_spans_however_long_it_is(collector, tmp_path):
    from tests.support import text_models

    text_models.decoder(tmp_path / "chat")
    body = {"model": "chat", "prompt": "The pier", "max_tokens": 40, "ignore_eos": True, "stream": True}
    with Server("--models", tmp_path, env=collector.variables("grpc")) as server:
        root = collector.request(post(server, "/v1/completions", body, traceparent=TRACEPARENT))
    assert (root.name, parent_of(root)) == ("POST /v1/completions", (TRACE, PARENT))
    assert root.outline() == ["queue", *["batch"] * MOST_BATCH_SPANS]
    assert root.children[-1].attributes["batch.count"] == 40 - MOST_BATCH_SPANS + 1


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "named", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_EXPORTER": "zipkin"},
    ],
)
def test_traces_are_off_unless_the_variables_ask(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert exporter_from_environment() is None


def test_neither_side_imports_what_it_does_not_use(server):
    program = f"""
import sys, tensorpier
assert tensorpier.Client({server.url("grpc")!r}).infer("colours", dict(rgb=[[1, 2, 3]])).request_id
assert "opentelemetry" not in sys.modules
import tensorpier_server.app
assert "opentelemetry.sdk" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
