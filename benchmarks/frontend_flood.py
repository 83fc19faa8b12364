"""A light tenant's latency while another sender floods the front end with work to parse or encode."""

import asyncio
import contextlib
import gzip
import itertools
import json
import multiprocessing
import struct
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

from benchmarks import shared_server
from benchmarks.measuring import print_header, print_row
from benchmarks.raw_clients import GrpcConnection, HttpConnection, connect, grpc_headers, grpc_message, http_request
from tensorpier import ElementType
from tensorpier.protocol import accelerator_pb, inference_pb
from tests.support import onnx_models

CALLERS = 512
TRANSPORTS = HTTP, UNARY, STREAM = "HTTP", "gRPC", "gRPC stream"
_GRPC_CONNECTIONS = 16
_PAUSE_SECONDS = 0.01  # between the light tenant's calls
_INFERENCE, _ACCELERATOR = "/inference.GRPCInferenceService/", "/tensorpier.v1.Accelerator/"
_VALUES, _STRINGS, _RESULT_VALUES = 14_000, 11_000, 100_000


class Load(NamedTuple):
    """A request that each caller sends again as soon as it has the response."""

    transport: str
    path: str
    body: bytes = b""
    sender: str = "heavy"  # a tenant, or "keyless", which takes a new name for each caller, or "wrong"
    compressed: bool = False
    succeeds: bool = True


def _json_load(path, document, **options):
    return Load(HTTP, path, json.dumps(document, separators=(",", ":")).encode(), **options)


def _json_infer(model, name, datatype, shape, data, outputs=(), **options):
    document = {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}], "outputs": outputs}
    return _json_load(f"/v2/models/{model}/infer", document, **options)


def _grpc_infer(transport, model, name, datatype, shape, contents, outputs=(), **options):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    request = inference_pb.ModelInferRequest(model_name=model, inputs=[tensor], outputs=outputs)
    method = "ModelInfer" if transport == UNARY else "ModelStreamInfer"
    return Load(transport, _INFERENCE + method, request.SerializeToString(), **options)


def numbers(transport, count=4, **options):
    if transport == HTTP:
        return _json_infer("numbers", "x", "FP32", [1, count], [0.5] * count, **options)
    return _grpc_infer(transport, "numbers", "x", "FP32", [1, count], {"fp32_contents": [0.5] * count}, **options)


def _computation(steps):
    names = [f"v{index}" for index in range(steps + 1)]
    chain = [{"op": "gather", "inputs": [a, "order"], "outputs": [b]} for a, b in itertools.pairwise(names)]
    arguments = [{"name": "v0", "datatype": "FP32", "shape": [3]}, {"name": "order", "datatype": "INT32", "shape": [3]}]
    return {"arguments": arguments, "steps": chain, "outputs": {"y": names[-1]}}


def floods():
    """Each kind of flood, by its title."""
    classes = [{"name": "y", "parameters": {"classification": 1000}}]
    grpc_classes = [{"name": "y", "parameters": {"classification": {"int64_param": 1000}}}]
    shapes = accelerator_pb.OpRequest(op="topk", inputs=[{"shape": [2, 6]}], params_json='{"k": 5}')
    computation = accelerator_pb.CreateComputationRequest(computation_json=json.dumps(_computation(100)))
    kinds = {
        "small calls": numbers(HTTP),
        "56 KB of JSON": numbers(HTTP, _VALUES),
        "56 KB of JSON, keyless": numbers(HTTP, _VALUES, sender="keyless"),
        "1 MB of JSON, keyless": numbers(HTTP, 250_000, sender="keyless"),
        "1 MB of JSON in gzip": numbers(HTTP, 250_000, compressed=True),
        "large JSON results": _json_infer("fill", "shape", "INT64", [1], [_RESULT_VALUES]),
        "strings": _json_infer("strings", "x", "BYTES", [_STRINGS], ["ab"] * _STRINGS),
        "classification": _json_infer("fill", "shape", "INT64", [1], [_RESULT_VALUES], classes),
        "op listing": Load(HTTP, "/v1/ops"),
        "op shapes": _json_load("/v1/ops/topk/shapes", {"shapes": [[2, 6]], "params": {"k": 5}}),
        "new computations": _json_load("/v1/computations", {"computation": _computation(100), "constants": []}),
        "/openapi.json": Load(HTTP, "/openapi.json", sender="keyless"),
        "/metrics": Load(HTTP, "/metrics"),
        "wrong keys": numbers(HTTP, sender="wrong", succeeds=False),
    }
    kinds = {f"{HTTP}: {title}": load for title, load in kinds.items()}
    for transport in UNARY, STREAM:
        infer = partial(_grpc_infer, transport)
        kinds |= {
            f"{transport}: small calls": numbers(transport),
            f"{transport}: 56 KB of typed values, keyless": numbers(transport, _VALUES, sender="keyless"),
            f"{transport}: 1 MB in gzip": numbers(transport, 250_000, compressed=True),
            f"{transport}: strings": infer("strings", "x", "BYTES", [_STRINGS], {"bytes_contents": [b"ab"] * _STRINGS}),
            f"{transport}: classification": infer(
                "fill", "shape", "INT64", [1], {"int64_contents": [_RESULT_VALUES]}, grpc_classes
            ),
        }
    return kinds | {
        f"{UNARY}: op listing": Load(UNARY, _ACCELERATOR + "ListOps"),
        f"{UNARY}: op shapes": Load(UNARY, _ACCELERATOR + "OpShapes", shapes.SerializeToString()),
        f"{UNARY}: new computations": Load(UNARY, _ACCELERATOR + "CreateComputation", computation.SerializeToString()),
        f"{UNARY}: wrong keys": numbers(UNARY, sender="wrong", succeeds=False),
    }


def write_models(folder):
    onnx_models.save(onnx_models.scale(3), folder / "numbers.onnx")
    onnx_models.save(onnx_models.identity(ElementType.BYTES, ["length"]), folder / "strings.onnx")
    onnx_models.save(onnx_models.fill(), folder / "fill.onnx")


@contextlib.asynccontextmanager
async def callers(addresses, load, count, key):
    """Gives a function for each caller, which sends the load's request once and takes what `raw_clients` does."""
    body = gzip.compress(load.body) if load.compressed else load.body
    kind, protocol = (HttpConnection, "http") if load.transport == HTTP else (GrpcConnection, "grpc")
    wanted = count if load.transport == HTTP else min(count, _GRPC_CONNECTIONS)
    connections = [await connect(kind, addresses[protocol]) for _ in range(wanted)]
    message, sends = grpc_message(body, load.compressed), []
    for number, connection in zip(range(count), itertools.cycle(connections)):
        headers = {"authorization": f"Bearer {key}"} if key else {"tensorpier-client": f"name {number}"}
        if load.compressed:
            headers["content-encoding" if load.transport == HTTP else "grpc-encoding"] = "gzip"
        if load.transport == HTTP:
            sends.append(partial(connection.send, http_request("POST" if body else "GET", load.path, headers, body)))
        elif load.transport == UNARY:
            sends.append(partial(connection.call, grpc_headers(load.path, headers), message))
        else:
            sends.append(partial(connection.send, connection.open(grpc_headers(load.path, headers)), message))
    try:
        yield sends
    finally:
        for connection in connections:
            connection.transport.abort()


def succeeded(load, body):
    """A stream's failures come as messages, whose first field is the error."""
    return body is not None and not (load.transport == STREAM and body.startswith(b"\x0a"))


async def _flood(addresses, load, key, parent):
    """Reports when it has begun, goes on until it is told to stop, and reports its responses by success."""
    loop, stop, outcomes = asyncio.get_running_loop(), asyncio.Event(), Counter()

    def again(send, body):
        if not stop.is_set():
            outcomes[succeeded(load, body)] += 1
            send(partial(again, send))

    loop.add_reader(parent.fileno(), stop.set)
    async with callers(addresses, load, CALLERS, key) as sends:
        parent.send(None)
        for send in sends:
            send(partial(again, send))
        await stop.wait()
    parent.send(outcomes)


def _flood_process(*arguments):
    uvloop.run(_flood(*arguments))


async def _light(addresses, transport, seconds):
    """The light tenant's latencies."""
    load, taken, end = numbers(transport), [], time.perf_counter() + seconds
    async with callers(addresses, load, 1, shared_server.key_of("light")) as (send,):
        while (began := time.perf_counter()) < end:
            send((response := asyncio.get_running_loop().create_future()).set_result)
            body = await asyncio.wait_for(response, 60)
            taken.append(time.perf_counter() - began)
            if not succeeded(load, body) or (b"1.5" if transport == HTTP else struct.pack("f", 1.5)) not in body:
                raise RuntimeError(f"the light tenant got {body!r} over {transport}")
            await asyncio.sleep(_PAUSE_SECONDS)
    return taken


async def _all_light(addresses, seconds):
    return await asyncio.gather(*(_light(addresses, transport, seconds) for transport in TRANSPORTS))


def measure(server, load, seconds):
    """The flood's responses by success, and the light tenant's latencies on each transport from the flood's start."""
    key = None if load.sender == "keyless" else shared_server.key_of(load.sender)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_flood_process, args=(server.addresses, load, key, theirs)
    )
    process.start()
    theirs.close()
    try:
        ours.recv()
        latencies = uvloop.run(_all_light(server.addresses, seconds))
        ours.send(None)
        return ours.recv(), latencies
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        with shared_server.start({"heavy": 1, "light": 1}, "--models", folder, keyless=True) as server:
            uvloop.run(_all_light(server.addresses, 0.1))
            yield server


def run(rounds, seconds, wanted=""):
    title = f"{CALLERS} callers flood the front end. A light tenant's p99 in ms, by its transport"
    print_header(title, "Flood", "Served a second", "Refused", *TRANSPORTS)
    for title, load in floods().items():
        if wanted not in title:
            continue
        with serving() as server:
            outcomes, latencies = measure(server, load, rounds * seconds)
        if not outcomes[load.succeeds]:
            title += " (none ended as intended)"
        rates = [f"{outcomes[success] / (rounds * seconds):.0f}" for success in (True, False)]
        print_row(title, *rates, *(f"{1e3 * np.percentile(taken, 99):.0f}" for taken in latencies))
