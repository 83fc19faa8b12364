"""Turns, deadlines, cancellation and bounds on a real server, over HTTP and gRPC."""

import asyncio

import numpy as np
import pytest

import tensorpier
from tests.support.arrays import floats
from tests.support.onnx_models import ENDLESS, ENDLESS_SPIN
from tests.support.stock_client import StockClient

SOME_WORK = {"steps": np.array(5000)}


async def queued(server, length):
    await asyncio.to_thread(server.wait_for_queue, length)


@pytest.mark.slow
def test_a_light_client_goes_ahead_of_a_flood(server, door):
    async def scenario():
        finished = []

        async def call(client, name):
            await client.infer("spin", SOME_WORK)
            finished.append(name)

        # Over HTTP each request needs a connection, and one client keeps at most 256.
        floods = [tensorpier.AsyncClient(server.url(door), name="flood") for _ in range(2)]
        async with floods[0], floods[1], tensorpier.AsyncClient(server.url(door), name="light") as light:
            with server.device_held():
                calls = [asyncio.create_task(call(floods[index % 2], "flood")) for index in range(500)]
                await queued(server, 500)
                calls.append(asyncio.create_task(call(light, "light")))
                await queued(server, 501)
            await asyncio.gather(*calls)
        return finished

    finished = asyncio.run(scenario())
    assert len(finished) == 501
    assert finished.index("light") < 10  # its turn is the second; replies may overtake each other a little


def test_priority_orders_a_clients_own_requests(server, stock, threads):
    with server.device_held():
        # Were the endless request to go first, the urgent one would never be answered.
        patient = server.send_and_leave_open("spin", ENDLESS_SPIN, "same")
        server.wait_for_queue(1)
        urgent = threads.submit(stock.infer, "spin", SOME_WORK, client="same", priority=1)
        server.wait_for_queue(2)
    with patient:
        assert urgent.result(30)["count"] == 5000


def test_a_timeout_ends_the_wait_and_states_its_unit(server, stock):
    with server.device_held():
        with stock.refused(504, "100000 microseconds"):
            stock.infer("rows", {"x": floats(1, 4)}, timeout=100_000)
        assert server.status()["queued"] == 0


def test_a_request_that_its_own_queue_would_make_late_is_refused_at_once(server, stock, threads):
    with server.client("http", name="backlog") as pier:
        seconds = min(pier.infer("spin", SOME_WORK).device_seconds for _ in range(3))
    with server.device_held():
        waiting = [threads.submit(stock.infer, "spin", SOME_WORK, client="backlog") for _ in range(16)]
        server.wait_for_queue(16)
        timeout = round(8e6 * seconds)
        with stock.refused(429, "client 'backlog' is too long"):
            stock.infer("spin", SOME_WORK, client="backlog", timeout=timeout)
        with stock.refused(504, "microseconds"):
            stock.infer("spin", SOME_WORK, client="another", timeout=timeout)
    assert [call.result(60)["count"] for call in waiting] == [5000] * 16


def test_a_timeout_stops_the_run_itself(server, stock):
    with stock.refused(504, "microseconds"):
        stock.infer("spin", {"steps": ENDLESS}, timeout=50_000)
    assert stock.infer("spin", SOME_WORK, timeout=20_000_000)["count"] == 5000
    assert server.status()["worker_restarts"] == 0


@pytest.mark.parametrize("how", ["hang up", "deadline"])
def test_abandoned_requests_are_dropped_and_their_neighbours_answered(server, door, how):
    async def scenario():
        async with tensorpier.AsyncClient(server.url(door)) as pier:
            with server.device_held():
                stayers = [asyncio.create_task(pier.infer("rows", {"x": floats(1, 4, start=n)})) for n in range(3)]
                await queued(server, 3)
                timeout = 0.5 if how == "deadline" else None
                leavers = [
                    asyncio.create_task(pier.infer("rows", {"x": floats(1, 4)}, timeout=timeout)) for _ in range(200)
                ]
                if how == "hang up":
                    await queued(server, 203)
                    for leaver in leavers:
                        leaver.cancel()
                endings = await asyncio.gather(*leavers, return_exceptions=True)
                assert {type(ending) for ending in endings} <= {asyncio.CancelledError, tensorpier.DeadlineError}
                await queued(server, 3)
            return [answer["y"][0, 0] for answer in await asyncio.gather(*stayers)]

    before = server.statistics("rows")["inference_count"]
    assert asyncio.run(scenario()) == [0, 1, 2]
    assert server.statistics("rows")["inference_count"] == before + 3


def test_hanging_up_after_a_large_body_drops_it_too(server):
    large = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [100_000], "data": [0] * 100_000}]}
    with server.device_held():
        with server.send_and_leave_open("identity_fp32", large):
            server.wait_for_queue(1)
        server.wait_for_queue(0)
        assert server.status()["ready"]


@pytest.mark.parametrize(("size", "fitting", "limit"), [(1, 4, "4 waiting requests"), (100_000, 2, "1048576")])
def test_a_full_queue_refuses_at_once_and_only_its_owner(strict_server, door, threads, size, fitting, limit):
    stock = StockClient(strict_server, door)

    def call(client):
        return stock.infer("identity_fp32", {"x": floats(size)}, client=client)

    with strict_server.device_held():
        waiting = [threads.submit(call, "greedy") for _ in range(fitting)]
        strict_server.wait_for_queue(fitting)
        with stock.refused(429, "'greedy'", limit, "max_queue"):
            call("greedy")
        waiting.append(threads.submit(call, "modest"))
        strict_server.wait_for_queue(fitting + 1)
    assert all(done.result()["y"].size == size for done in waiting)


def test_callers_without_a_name_share_their_hosts_place(strict_server, threads):
    clients = [StockClient(strict_server, door) for door in ("http", "grpc")]
    with strict_server.device_held():
        waiting = [threads.submit(stock.infer, "rows", {"x": floats(1, 4)}) for stock in clients * 2]
        strict_server.wait_for_queue(4)
        for stock in clients:
            with stock.refused(429, "'127.0.0.1'"):
                stock.infer("rows", {"x": floats(1, 4)})
    assert all(done.result() for done in waiting)


def test_tiny_runs_are_not_tied_to_one_that_was_mispredicted(server, pier, threads):
    for _ in range(2):
        pier.infer("spin", {"steps": 1})
        pier.infer("rows", {"x": floats(1, 4)})
        pier.infer("lookup", {"ids": [1]})
    with server.device_held():
        before = threads.submit(pier.infer, "rows", {"x": floats(1, 4)}, timeout=20)
        server.wait_for_queue(1)
        mispredicted = server.send_and_leave_open("spin", ENDLESS_SPIN)
        server.wait_for_queue(2)
        after = threads.submit(StockClient(server, "http").infer, "lookup", {"ids": [1]}, timeout=20_000_000)
        server.wait_for_queue(3)
    with mispredicted:
        assert before.result()["y"].shape == (1, 4)
    assert after.result()["vectors"].shape == (1, 4)


def test_an_abandoned_op_is_interrupted(pier):
    boxes, scores = np.tile(np.float32([0, 0, 1, 1]), (1, 700_000, 1)), np.ones((1, 1, 700_000), np.float32)
    pier.run_op("onnx_nms", [boxes[:, :1], scores[..., :1]])
    with pytest.raises(tensorpier.DeadlineError):  # comparing all of these, and keeping them, would take minutes
        pier.run_op("onnx_nms", [boxes, scores, [-1], [1.0]], timeout=0.5)
    assert pier.run_op("topk", [floats(3)], {"k": 1}, timeout=20)[0] == 2
