"""A light tenant's request overtakes a flood that was sent before it. `benchmarks frontend-flood` has the times."""

import asyncio
import contextlib

import psutil
import pytest
import uvloop

from benchmarks import frontend_flood, shared_server
from benchmarks.frontend_flood import HTTP, STREAM, UNARY, callers, numbers, succeeded
from benchmarks.raw_clients import GrpcConnection, connect, grpc_headers, grpc_message
from tests.support.server import wait_until

pytestmark = pytest.mark.slow
FLOODS = frontend_flood.floods()


@pytest.fixture(scope="module")
def server():
    with frontend_flood.serving() as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@contextlib.contextmanager
def stopped(server):
    """What is sent meanwhile is all there when the server next looks."""
    processes = [parent := psutil.Process(server.pid), *parent.children()]
    for process in processes:
        process.suspend()
    try:
        wait_until(lambda: parent.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        for process in processes:
            process.resume()


def response_to(send):
    send((response := asyncio.get_running_loop().create_future()).set_result)
    return response


@pytest.mark.parametrize(
    ("title", "count", "transport"),
    [
        ("HTTP: 56 KB of JSON", 200, HTTP),
        ("HTTP: 56 KB of JSON, keyless", 200, UNARY),
        ("HTTP: new computations", 60, STREAM),
        ("gRPC: strings", 60, UNARY),
        ("gRPC stream: strings", 50, HTTP),
    ],
)
def test_a_light_request_is_answered_before_most_of_a_flood(server, title, count, transport):
    flood, light = FLOODS[title], numbers(transport)
    key = None if flood.sender == "keyless" else shared_server.key_of(flood.sender)

    async def main():
        async with (
            callers(server.addresses, flood, count, key) as floods,
            callers(server.addresses, light, 1, shared_server.key_of("light")) as (send,),
            asyncio.timeout(120),
        ):
            await response_to(send)
            with stopped(server):
                earlier = [response_to(each) for each in floods]
                await asyncio.sleep(0.01)  # they are written in the next iteration
            await asyncio.wait(earlier, return_when=asyncio.FIRST_COMPLETED)
            waiting = [each for each in earlier if not each.done()]
            assert succeeded(light, await response_to(send))
            assert sum(not each.done() for each in waiting) > len(waiting) / 2
            # None is refused, since none has a deadline.
            assert {succeeded(flood, body) for body in await asyncio.gather(*earlier)} == {flood.succeeds}

    uvloop.run(main())


def test_grpc_calls_that_expire_while_they_wait_cost_the_others_nothing(server):
    load, key = numbers(UNARY), {"authorization": f"Bearer {shared_server.key_of('heavy')}"}
    hasty, patient = (grpc_headers(load.path, key | {"grpc-timeout": timeout}) for timeout in ("1m", "100S"))

    async def main():
        connection, message = await connect(GrpcConnection, server.addresses["grpc"]), grpc_message(load.body)
        calls = [
            response_to(lambda done, n=number: connection.call(hasty if n % 10 else patient, message, done))
            for number in range(2000)
        ]
        bodies = await asyncio.wait_for(asyncio.gather(*calls), 120)
        connection.transport.close()
        return bodies

    bodies = uvloop.run(main())
    assert None not in bodies[::10]
    assert bodies.count(None) > 900
