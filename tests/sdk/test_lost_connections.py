"""What the SDK does when a connection drops while the server lives on, as when a front end dies."""

import asyncio

import numpy as np
import pytest

import tensorpier
from tensorpier import OdlaStatus
from tensorpier._retries import Attempts
from tests.support.arrays import assert_same_bits, floats
from tests.support.either_client import KINDS, client_of
from tests.support.relays import Relay

STEP = np.ones((1, 1, 8), np.float32)


@pytest.fixture
def relay(server, door):
    with Relay(server.ports[door]) as running:
        yield running


@pytest.fixture
def relayed(relay, door):
    with tensorpier.Client(f"{door}://{relay.address}") as pier:
        yield pier


@pytest.fixture
def interrupted(server, relay, threads):
    """Makes a call, and cuts its connection while it is queued. Gives its future."""

    def call(function):
        function()  # which loads what it needs
        with server.device_held():
            future = threads.submit(function)
            server.wait_for_queue(1)
            relay.cut()
        return future

    return call


def caches(pier):
    return [pier.put(np.zeros((1, 4, 8), np.float32)) for _ in range(2)]


def reading_call(pier, way):
    x = pier.put(floats(3, 4))
    if way == "model":
        return lambda: pier.infer("identity_fp32", {"x": x})["y"]
    if way == "op":
        return lambda: pier.run_op("relu", [x])[0]
    if way == "map":
        return lambda: next(pier.map_op("relu", [[x]]))[0]
    computation = pier.computation(lambda graph: {"y": graph.run_op("relu", [graph.argument("x", "f", (3, 4))])[0]})
    return lambda: computation.run({"x": x})["y"]


def writing_call(pier, way):
    inputs = [STEP, STEP, STEP, *caches(pier)]
    if way == "op":
        return lambda: pier.run_op("attention", inputs)
    if way == "map":
        return lambda: list(pier.map_op("attention", [inputs]))

    def attend(graph):
        return {"y": graph.run_op("attention", [graph.argument("q", "f", STEP.shape), *inputs[1:]])[0]}

    def call_it(graph):
        return graph.infer(inner.id, {"q": graph.argument("q", "f", STEP.shape)})

    inner = pier.computation(attend)
    computation = inner if way == "computation" else pier.computation(call_it)
    return lambda: (computation.run({"q": STEP}), inner)


@pytest.mark.parametrize("way", ["model", "op", "map", "computation"])
def test_a_call_that_only_reads_resident_tensors_is_sent_again(relayed, relay, interrupted, way):
    assert_same_bits(interrupted(reading_call(relayed, way)).result(), floats(3, 4))
    assert relay.connections > 1


@pytest.mark.parametrize("way", ["op", "map", "computation", "nested computation"])
def test_a_call_that_writes_to_them_is_not(relayed, interrupted, way):
    error = interrupted(call := writing_call(relayed, way)).exception()
    assert (error.status, error.retryable) == (OdlaStatus.PARTITION_RESET, False)
    assert "may have changed a resident tensor" in str(error)
    call()


def test_a_write_that_never_reached_a_server_is_tried_again(server, door, monkeypatch):
    with Relay(server.ports[door]) as gone:
        pass
    failures, pause_after = [], Attempts.pause_after
    monkeypatch.setattr(Attempts, "pause_after", lambda self, error: failures.append(error) or pause_after(self, error))
    with server.client(door) as direct, tensorpier.Client(f"{door}://{gone.address}", retries=2) as pier:
        with pytest.raises(tensorpier.UnavailableError):
            pier.run_op("attention", [STEP, STEP, STEP, *caches(direct)])
        assert [type(each).__name__ for each in failures] == ["UnreachableError"] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("door", ["http"])
def test_a_pooled_connection_that_was_closed_costs_no_try(relay, kind):
    with client_of(kind, f"http://{relay.address}", retries=0) as pier:
        for _ in range(3):
            assert pier.status()["ready"]
            relay.cut()
    assert relay.connections == 3


@pytest.mark.parametrize("door", ["http"])
def test_even_if_the_event_loop_has_not_run_since(relay):
    async def scenario():
        async with tensorpier.AsyncClient(f"http://{relay.address}", retries=0) as pier:
            await pier.status()
            relay.cut()
            return await pier.status()

    assert asyncio.run(scenario())["ready"]
