"""What each key may see, and the JSON log."""

import contextlib
import json
import signal
import subprocess

import grpc
import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tests.support import onnx_models
from tests.support.keyed_server import key_of, refusal
from tests.support.metrics import Growth, Metrics
from tests.support.server import COMMAND, wait_until
from tests.telemetry.names import MARKUP, MARKUP_MODEL

X = np.ones((1, 2), np.float32)


def entries(server, **fields):
    """Every line must be an object."""
    lines = [json.loads(line) for line in server.log().split("\n")[:-1]]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    return [line for line in lines if fields.items() <= line.items()]


@contextlib.contextmanager
def reloaded(server, old, new):
    def reload(text):
        reloads = len(entries(server, message="the config is reloaded"))
        server.config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(entries(server, message="the config is reloaded")) > reloads)

    before = server.config.read_text()
    reload(before.replace(old, new))
    try:
        yield
    finally:
        reload(before)


def test_metrics_need_a_key_unless_they_are_opened(watched):
    grown = Growth(watched)
    assert watched.http("GET", "/metrics", key=None).code == watched.http("GET", "/v1/overview", key="no").code == 401
    with tensorpier.Client(watched.url("grpc"), "wrong") as stranger:
        refusal(OdlaStatus.FAILURE, stranger.infer, "private", {"x": X})
    assert grown(tenant="(unknown)", status="ODLA_FAILURE") == 3
    with reloaded(watched, "access_log", "open_metrics = true\naccess_log"):
        assert {"operator", "search", MARKUP} <= Metrics(watched, key=None).values_of("tenant")
        assert watched.http("GET", "/v1/overview", key=None).code == 401


def test_a_tenant_learns_nothing_of_the_others(watched, door):
    with watched.tenant("search", door) as search, watched.tenant(MARKUP, door) as own:
        search.infer("private", {"x": X})
        own.infer(MARKUP_MODEL, {"x": X})
        for model in ("private", "absent"):
            refusal(OdlaStatus.FAILURE, own.infer, model, {"x": X})
        metrics, overview = Metrics(watched, key_of(MARKUP)), own.overview()
    assert metrics.values_of("tenant") == {MARKUP}
    assert metrics.total("requests_total", target=MARKUP_MODEL, status="ODLA_SUCCESS") > 0
    assert metrics.total("tenant_memory_quota_bytes") == 2**20
    assert not metrics.matching("memory_bytes") + metrics.matching("worker_busy_seconds_total")
    for secret in ("search", "operator", "private", "broken"):
        assert secret not in metrics.text + json.dumps(overview)
    (caller,) = overview["callers"]
    assert (caller["tenant"], overview["sees_all"], overview["devices"][0]["memory_used"]) == (MARKUP, False, None)
    assert 0 < caller["latency"]["p50"] <= caller["latency"]["p99"]
    with watched.tenant("operator", door) as operator:
        everything = operator.overview()
    assert [caller["tenant"] for caller in everything["callers"]] == ["operator", "search", MARKUP]
    assert any(fault["kind"] == "failed_load" and "broken" in fault["message"] for fault in everything["faults"])


def test_callers_without_a_key_are_named_only_to_admins(watched):
    with reloaded(watched, "access_log", "allow_anonymous = true\naccess_log"):
        watched.http("POST", "/v1/ops/topk/run", {"inputs": []}, {"tensorpier-client": "ada@lab"}, key=None)
        assert "ada@lab" in [caller["client"] for caller in watched.http("GET", "/v1/overview").json()["callers"]]
        (all_of_them,) = watched.http("GET", "/v1/overview", key=None).json()["callers"]
    assert (all_of_them["tenant"], all_of_them["client"]) == ("anonymous", "")


def test_memory_and_evictions(watched):
    with watched.tenant("search") as pier:
        pier.infer("large_1", {"ids": [0]})
        grown, tensor = Growth(watched), pier.put(np.zeros(1000, np.uint8))
        for model in ("large_2", "large_1"):
            pier.infer(model, {"ids": [0]})
        metrics, sizes = Metrics(watched), {model["name"]: model["memory_bytes"] for model in pier.overview()["models"]}
        tensor.free()
    assert grown("evictions_total") >= 2
    assert sizes["large_1"] > 2 * 2**20 > sizes["large_2"] == 0
    assert 2 * 2**20 < metrics.total("memory_bytes", device="cpu") < metrics.total("memory_budget_bytes") == 3 * 2**20
    assert metrics.total("tenant_memory_bytes", tenant="search") >= 1000


@pytest.mark.slow
def test_uploads_and_their_failures_are_private(watched, tmp_path):
    onnx_models.save(onnx_models.scale(2), tmp_path / "good.onnx")
    (tmp_path / "corrupt.onnx").write_text("not a model")
    with watched.tenant("search") as pier, watched.tenant(MARKUP) as other:
        name = pier.upload(tmp_path / "good.onnx", name='my "ranker"')
        pier.infer(name, {"x": X})
        refusal(OdlaStatus.INVALID_PARAM, pier.upload, tmp_path / "corrupt.onnx")
        assert "corrupt" in pier.overview()["faults"][0]["message"]
        seen_by_other = Metrics(watched, key_of(MARKUP)).text + json.dumps(other.overview())
        pier.unload(name)
    assert Metrics(watched).total("requests_total", tenant="search", target=name) == 1
    assert "ranker" not in seen_by_other
    assert "corrupt" not in seen_by_other


def test_a_request_keeps_a_sane_id_and_gets_ours_otherwise(watched):
    def id_of(given):
        reply = watched.http("POST", "/v2/models/absent%0A/infer", {"inputs": []}, {"x-request-id": given})
        (line,) = wait_until(lambda: entries(watched, request_id=reply.headers["x-request-id"]))
        assert (line["tenant"], line["status"], line["door"]) == ("operator", "ODLA_FILE_NOT_EXIST", "http")
        return line["request_id"]

    assert id_of("order-66") == "order-66"
    for odd in ("", "two words", "x" * 129, '"<\xe9>'):
        assert len(id_of(odd)) == 16
    for key in (key_of("search"), "wrong"):
        metadata = [("authorization", f"Bearer {key}"), ("x-request-id", f"grpc-{len(key)}")]
        with grpc.insecure_channel(watched.address("grpc")) as channel, pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary("/tensorpier.v1.Accelerator/Infer")(b"", metadata=metadata)
        assert dict(raised.value.trailing_metadata())["x-request-id"] == f"grpc-{len(key)}"
        wait_until(lambda sent=metadata[1][1]: entries(watched, request_id=sent, door="grpc"))
    assert "the-secret-key" not in watched.log()


def test_the_sdks_error_has_the_id_of_its_line(watched, door):
    with watched.tenant("search", door, name="ada") as pier, pytest.raises(tensorpier.NotFoundError) as raised:
        pier.infer("absent", {"x": X})
    (line,) = wait_until(lambda: entries(watched, request_id=raised.value.request_id))
    assert (line["client"], line["error"]) == ("ada", str(raised.value))


def test_whatever_a_worker_prints_becomes_json(watched):
    with watched.tenant("search") as pier:
        for sin in (10, 11):
            pier.run_op("noisy", [X], {"sin": sin})
    (line,) = wait_until(lambda: entries(watched, message="two\nlines"))
    assert line["logger"] == "noisy"
    assert entries(watched, message=f"worker {line['pid']} is up on op noisy")
    printed = {line["message"] for line in entries(watched, logger="tensorpier_server.output")}
    assert {'native \\xff "noise"', '{"level": 1}', "printed"} <= printed


def test_a_hang_is_listed_with_its_request_for_its_own_tenant(watched):
    with reloaded(watched, "max_run_seconds = 60", "max_run_seconds = 0.1"):
        reply = watched.http("POST", "/v2/models/spin/infer", onnx_models.ENDLESS_SPIN, key=key_of("search"))
    request_id = reply.headers["x-request-id"]
    assert entries(watched, request_id=request_id, fault="hang")
    for tenant, sees_it in [("operator", True), ("search", True), (MARKUP, False)]:
        faults = watched.http("GET", "/v1/overview", key=key_of(tenant)).json()["faults"]
        assert (request_id in [fault["request_id"] for fault in faults]) == sees_it


@pytest.mark.slow
def test_crashes_and_the_quarantine_show_everywhere(watched):
    grown = Growth(watched)
    with watched.tenant("search") as pier:
        for _ in range(3):
            refusal(OdlaStatus.PARTITION_RESET, pier.run_op, "noisy", [X], {"sin": 5})
        pier.infer("private", {"x": X})
        assert {"worker_death", "offence", "quarantine"} <= {fault["kind"] for fault in pier.overview()["faults"]}
    assert grown("worker_restarts_total", device="op noisy") == grown("faults_total", kind="worker_death") >= 3
    assert grown("tenant_quarantines", tenant="search") == 1
    (quarantine,) = entries(watched, fault="quarantine")
    line = {"request_id": quarantine["request_id"], "status": "ODLA_PARTITION_RESET", "level": "ERROR"}
    wait_until(lambda: entries(watched, **line))
    with watched.tenant(MARKUP) as bystander:
        assert {fault["kind"] for fault in bystander.overview()["faults"]} == {"worker_death"}


def test_a_failed_start_is_logged_as_json():
    done = subprocess.run([*COMMAND, "--log-format=JSON", "--max-queue=0"], capture_output=True)
    line = json.loads(done.stdout + done.stderr)
    assert (done.returncode, line["level"]) == (1, "CRITICAL")
    assert "max_queue" in line["message"]


@pytest.mark.slow
def test_an_upload_does_not_feed_the_batch_sizes_of_the_model_that_it_shadows(watched, tmp_path):
    def rows(viewer):
        samples = Metrics(watched, key_of(viewer)).matching("batch_size_sum", target=MARKUP_MODEL)
        return {sample.labels.get("tenant"): sample.value for sample in samples}

    onnx_models.save(onnx_models.scale(5), tmp_path / "own.onnx")
    with watched.tenant("search") as pier:
        pier.infer(MARKUP_MODEL, {"x": X})
        before = rows(MARKUP)
        pier.upload(tmp_path / "own.onnx", name=MARKUP_MODEL)
        try:
            assert pier.infer(MARKUP_MODEL, {"x": np.ones((7, 2), np.float32)})["y"][0, 0] == 5
        finally:
            pier.unload(MARKUP_MODEL)
    assert list(before) == [None]
    assert rows(MARKUP) == before
    assert rows("search") == rows("operator") == before | {"search": 7}
    uses = Metrics(watched).matching("requests_total", tenant="search", target=MARKUP_MODEL, status="ODLA_SUCCESS")
    assert {sample.labels.get("kind"): sample.value for sample in uses}["upload"] == 1
    targets = {each["name"]: each["requests"] for each in watched.http("GET", "/v1/overview").json()["targets"]}
    assert targets[f"{MARKUP_MODEL} (upload of search)"] == 1
    assert MARKUP_MODEL in targets


def test_a_caller_without_a_key_is_not_shown_anothers_fault(watched):
    with reloaded(watched, "max_run_seconds = 60", "allow_anonymous = true\nmax_run_seconds = 0.1"):
        watched.http("POST", "/v2/models/spin/infer", onnx_models.ENDLESS_SPIN, {"tensorpier-client": "eve"}, key=None)
        seen = [str(watched.http("GET", "/v1/overview", key=key).json()["faults"]) for key in (watched.key, None)]
    assert ["'eve'" in each for each in seen] == [True, False]
