"""Every request counts once, under labels that no client can multiply."""

import contextlib
import queue
import re
import socket
import time

import grpc
import numpy as np
import pytest
import tritonclient.grpc

import tensorpier
from tests.support import onnx_models
from tests.support.metrics import Growth, Metrics
from tests.support.server import FRONTENDS, ROOT, Server, is_gone, wait_until
from tests.support.stock_client import StockClient

ROWS = {"x": np.ones((3, 4), np.float32)}


def test_each_request_counts_once_under_its_target_and_status(server, pier, stock):
    grown = Growth(server)
    charged = pier.infer("rows", ROWS).device_seconds
    stock.infer("rows", ROWS)
    for op in ("topk", "TopK", 17):
        pier.run_op(op, [ROWS["x"]], {"k": 1})
    for model, inputs in [("rows", {"x": np.ones(2, np.float32)}), ("absent", ROWS)]:
        with pytest.raises(tensorpier.OdlaError):
            pier.infer(model, inputs)
    pier.model_metadata("rows")
    pier.status(), pier.overview(), stock.call("is_server_ready")  # these only watch

    assert grown(tenant="anonymous") == grown() == 8
    assert grown(target="rows", status="ODLA_SUCCESS") == 2
    assert grown(target="topk", status="ODLA_SUCCESS") == 3
    assert grown(target="rows", status="ODLA_INVALID_PARAM") == 1
    assert grown(target="(unknown)", status="ODLA_FILE_NOT_EXIST") == 1
    assert grown(target="(none)") == 1
    assert grown("queue_seconds_count", target="rows") == grown("request_seconds_count", target="rows") == 2
    assert grown("device_seconds_total", target="rows") > charged > 0
    assert [grown("batch_size_bucket", target="rows", le=rows) for rows in ("2.0", "4.0")] == [0, 2]


def test_device_time_agrees_with_usage(server):
    with server.client("http") as pier:
        pier.infer("rows", ROWS)
        (used,) = pier.usage()
    assert Metrics(server).total("device_seconds_total") == pytest.approx(used["device_seconds"])


def test_a_merged_run_is_one_batch_and_its_members_show_as_queued(server, threads):
    with server.client("grpc") as pier, server.device_held() as holder:
        grown = Growth(server)
        calls = [threads.submit(pier.infer, "rows", ROWS) for _ in range(5)]
        server.wait_for_queue(5)
        began = time.monotonic()
        assert Metrics(server).total("queued_requests") == 5
        assert sorted(caller["queued"] for caller in pier.overview()["callers"])[-1] == 5
        waited = time.monotonic() - began
        holder.close()
        for call in calls:
            call.result()
    assert grown("batch_size_sum", target="rows") == 15
    assert grown("batch_size_count", target="rows") < 5
    assert grown("queue_seconds_sum", target="rows") >= 5 * waited


def test_those_who_give_up_are_counted_with_their_wait(server):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    with server.device_held(), tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
        grown = Growth(server)
        call = client.async_infer("rows", [StockClient(server, "grpc").tensor("x", ROWS["x"])], lambda **_: None)
        with server.send_and_leave_open("rows", body):
            server.wait_for_queue(2)
        call.cancel()
        assert server.http("POST", "/v2/models/rows/infer", {**body, "parameters": {"timeout": 50_000}}).code == 504
        with socket.create_connection(("127.0.0.1", server.ports["http"])) as half_sent:
            half_sent.sendall(b"POST /v2/models/rows/infer HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        wait_until(lambda: grown("cancelled_requests_total", target="rows") == 3)
        assert grown(target="rows", status="ODLA_TIMEOUT") == grown(target="rows") == 4
        assert grown("queue_seconds_count", target="rows") == 3
        assert grown("queue_seconds_sum", target="rows") >= 0.045


def test_refusals_before_the_queue_count(strict_server):
    grown = Growth(strict_server)
    assert strict_server.http("POST", "/v2/models/rows/infer", bytes(2**20 + 1)).code == 413
    assert strict_server.http("POST", "/v2/models/rows/infer", "{").code == 400
    with socket.create_connection(("127.0.0.1", strict_server.ports["http"])) as garbled:
        garbled.sendall(b"not HTTP\r\n\r\n")
        assert garbled.recv(100).startswith(b"HTTP/1.1 400")
    with grpc.insecure_channel(strict_server.address("grpc")) as channel:
        for method in ("ModelInfer", "Nothing"):
            with pytest.raises(grpc.RpcError):
                channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(b"\xff")
    assert grown(target="rows", status="ODLA_MEM_ERROR") == 1
    assert grown(target="rows", status="ODLA_INVALID_PARAM") == 1
    assert grown(status="ODLA_UNSUPPORTED_OP") == 1
    assert grown() == 5


def test_each_message_of_a_stream_counts(server):
    grown, replies, stock = Growth(server), queue.Queue(), StockClient(server, "grpc")
    with tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
        client.start_stream(lambda result, error: replies.put(error))
        for model in ("rows", "absent", "rows"):
            client.async_stream_infer(model, [stock.tensor("x", ROWS["x"])])
        assert [replies.get(timeout=60) is None for _ in range(3)] == [True, False, True]
        for _ in range(2):
            client.async_stream_infer("spin", [stock.tensor("steps", np.array(onnx_models.ENDLESS))])
        server.wait_for_queue(1)
        client.stop_stream(cancel_requests=True)
    wait_until(lambda: grown("cancelled_requests_total", target="spin") == 2)
    assert (grown(target="rows", status="ODLA_SUCCESS"), grown(status="ODLA_FILE_NOT_EXIST"), grown()) == (2, 1, 5)


def test_maps_and_large_tensors_count_a_call_at_a_time(server, pier):
    grown, large = Growth(server), {"x": np.ones((2**18, 4), np.float32)}
    *_, failure = pier.map("rows", [ROWS, ROWS, large, {"y": ROWS["x"]}], progress=False, return_exceptions=True)
    pier.infer("rows", large)
    with pytest.raises(tensorpier.NotFoundError) as raised:
        pier.infer("absent", large)
    assert len(failure.request_id) == len(raised.value.request_id) == 16
    assert (grown(target="rows", status="ODLA_SUCCESS"), grown(target="rows"), grown(target="(unknown)")) == (4, 5, 1)


def test_clients_computations_are_one_target(server, pier):
    def steps(graph):
        (positive,) = graph.run_op("relu", [graph.argument("x", np.float32, (None, 4))])
        return {"y": graph.infer("rows", {"x": positive})["y"]}

    grown = Growth(server)
    for _ in range(2):
        with pier.computation(steps) as computation:
            computation.run(ROWS)
    assert grown(target="(computations)", status="ODLA_SUCCESS") == 2
    assert grown(target="rows") == 0 < grown("device_seconds_total", target="rows")
    assert "computation-" not in Metrics(server).text


def test_every_kind_of_fault_has_a_series_before_it_happens(strict_server):
    table = (ROOT / "docs/monitoring.md").read_text().split("| Fault | Means |")[1].split("\n\n")[0]
    documented = {kind for row in table.splitlines()[2:] for kind in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert Metrics(strict_server).values_of("kind") == documented


def test_clients_cannot_multiply_the_series(strict_server):
    def invent_names(numbers):
        for number in numbers:
            for path in (f"/v2/models/m{number}/infer", f"/v1/ops/o{number}/run", f"/{number}"):
                strict_server.http("POST", path, {"inputs": []}, {"tensorpier-client": f"client {number}"})
            strict_server.http("POST", f"/v1/models/computation-{number}/infer", {"inputs": []})
        return len(Metrics(strict_server).samples)

    assert invent_names(range(1)) == invent_names(range(1, 50))
    callers = strict_server.http("GET", "/v1/overview").json()["callers"]
    assert len(callers) <= 33
    assert "(other callers)" in [caller["client"] for caller in callers]


@pytest.mark.slow
def test_front_ends_and_their_restarts_are_counted():
    def scrape_once_it_lists(pids):
        with contextlib.suppress(ConnectionError):  # the killed one may have accepted it
            scrape = Metrics(server)
            return scrape if scrape.values_of("pid") == {str(each.pid) for each in pids} and len(pids) == 2 else None

    with Server("--frontends=2") as server:
        for restarts in range(2):
            scrape = wait_until(lambda: scrape_once_it_lists(server.frontends()))
            assert (scrape.total("frontends"), scrape.total("frontends_up")) == (2, 2)
            assert scrape.total("frontend_restarts_total") == scrape.total("faults_total") == restarts
            for name in ("cpu_seconds_total", "resident_memory_bytes", "open_fds"):
                assert [sample.value > 0 for sample in scrape.matching(f"frontend_{name}")] == [True, True]
            (killed := server.frontends()[0]).kill()
            wait_until(lambda killed=killed: is_gone(killed))


def test_all_front_ends_are_up(server):
    scrape = Metrics(server)
    assert scrape.total("frontends") == scrape.total("frontends_up") == FRONTENDS
