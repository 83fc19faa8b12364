"""The deadline that a gRPC request takes to the engine. A real gRPC server and client stand around a recorder."""

import asyncio
import contextlib
import math
import socket
import time
from types import SimpleNamespace

import grpc
import pytest

from tensorpier.protocol import inference_pb as pb
from tensorpier_server.api.grpc.server import GrpcServer
from tensorpier_server.api.tensor_calls import TensorCalls
from tensorpier_server.engine.responses import ResponseStream
from tensorpier_server.settings import Settings
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.tally import Tallies
from tests.scheduler.simulation import caller


async def context_of_a_call(method, grpc_seconds, own_seconds):
    seen, tenant = [], caller("a").tenant

    async def infer(request, context):
        seen.append(context)
        raise context.timed_out()

    engine = SimpleNamespace(
        infer=infer,
        stream=lambda request, context: ResponseStream(lambda _: infer(request, context), context.reservation, 1),
        identify=lambda _: tenant,
        record=lambda *_: None,
        max_request=1000,
        is_traced=False,
        settings=Settings(),
        in_flight=BytesInFlight(1000),
        tally=Tallies().named,
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, path = f"127.0.0.1:{free.getsockname()[1]}", f"/inference.GRPCInferenceService/{method}"
    server = GrpcServer(TensorCalls(engine), None, None, None, address, False, None)
    await server.open()
    request = pb.ModelInferRequest(parameters={"timeout": {"int64_param": own_seconds * 10**6}})
    async with grpc.aio.insecure_channel(address) as channel:
        with contextlib.suppress(grpc.aio.AioRpcError):
            [_ async for _ in channel.stream_stream(path)(iter([request.SerializeToString()]), timeout=grpc_seconds)]
    await server.close(0)
    (context,) = seen
    return context


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
@pytest.mark.parametrize(
    ("grpc_seconds", "own_seconds", "due"),
    [(None, 0, math.inf), (1000, 0, 1000), (None, 2000, 2000), (1000, 2000, 1000), (3000, 2000, 2000)],
)
def test_the_earlier_of_the_two_timeouts_is_the_deadline(method, grpc_seconds, own_seconds, due):
    context = asyncio.run(context_of_a_call(method, grpc_seconds, own_seconds))
    assert context.deadline - time.perf_counter() == pytest.approx(due, abs=100)
    assert context.has_own_timeout == bool(own_seconds)
    if due == own_seconds:
        assert f"({own_seconds} s) ran out" in str(context.timed_out())
