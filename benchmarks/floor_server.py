"""The least that a server of our design does for a call with one row: the floor under our own cost.

It parses no request, checks and counts nothing, and answers with fixed bytes. With `--relay` it first does what no such
server can skip: it reads the caller's key and address, hands the row to a worker process in shared memory, waits for
the run, and sends a status.
"""

import argparse
import asyncio
import json
import mmap
import multiprocessing
import socket
from collections import deque

import grpc
import httptools
import numpy as np
import onnxruntime
import uvloop

from benchmarks import identity_models
from tensorpier.protocol import headers
from tensorpier.protocol import inference_pb as pb
from tensorpier_server.common.process_tuning import tune_process

_parser = argparse.ArgumentParser()
_parser.add_argument("--http-port", type=int)
_parser.add_argument("--grpc-port", type=int)
_parser.add_argument("--width", type=int)
_parser.add_argument("--relay", action="store_true")
_ARGUMENTS = _parser.parse_args()
_WIDTH = _ARGUMENTS.width
_ROW = bytes(4 * _WIDTH)
_MOST_ROWS = 64
_INPUTS, _OUTPUTS = (memoryview(mmap.mmap(-1, _MOST_ROWS * len(_ROW))) for _ in range(2))
_X, _Y = ({"name": name, "datatype": "FP32", "shape": [-1, -1]} for name in "xy")
_SERVER = {"name": "floor", "extensions": []}
_METADATA = {"name": "identity", "inputs": [_X], "outputs": [_Y]}
_CONFIG = {"name": "identity", "max_batch_size": _MOST_ROWS}
_OUTPUT = {**_Y, "shape": [1, _WIDTH]}
_SUCCESS = ((headers.ODLA_STATUS, "ODLA_SUCCESS"),)


def _work(link, others_end):
    others_end.close()
    session = onnxruntime.InferenceSession(identity_models.as_onnx())
    inputs, outputs = (np.frombuffer(each, np.float32).reshape(-1, _WIDTH) for each in (_INPUTS, _OUTPUTS))
    while rows := link.recv(_MOST_ROWS):  # a byte for each
        outputs[: len(rows)] = session.run(None, {"x": inputs[: len(rows)]})[0]
        link.sendall(rows)


class _Worker(asyncio.Protocol):
    """The rows of one turn of the loop share a run."""

    def __init__(self):
        self._waiting, self._unsent, self._loop = deque(), 0, asyncio.get_running_loop()

    def connection_made(self, transport):
        self._transport = transport

    def run(self, then):
        self._waiting.append(then)
        self._unsent += 1
        if self._unsent == 1:
            self._loop.call_soon(self._send)

    def _send(self):
        self._transport.write(bytes(self._unsent))
        self._unsent = 0

    def data_received(self, data):
        for _ in data:
            self._waiting.popleft()()


def _http_reply(document, tensor=b""):
    text = json.dumps(document).encode()
    lengths = f"content-length: {len(text + tensor)}\r\n" + (
        f"{headers.JSON_LENGTH}: {len(text)}\r\n" if tensor else ""
    )
    return f"HTTP/1.1 200 OK\r\n{lengths}\r\n".encode() + text + tensor


_HTTP_INFER = _http_reply({"outputs": [{**_OUTPUT, "parameters": {"binary_data_size": len(_ROW)}}]}, _ROW)
_HTTP_OTHERS = {
    b"/v2/models/identity": _http_reply(_METADATA),
    b"/v2/models/identity/config": _http_reply(_CONFIG),
}


class _HttpConnection(asyncio.Protocol):
    def __init__(self, worker):
        self._worker, self._parser = worker, httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_url(self, url):
        self._url = url

    def on_message_complete(self):
        if not self._url.endswith(b"/infer"):
            self._transport.write(_HTTP_OTHERS.get(self._url, _http_reply(_SERVER)))
        elif self._worker:
            self._worker.run(self._answer)
        else:
            self._answer()

    def _answer(self):
        if not self._transport.is_closing():
            self._transport.write(_HTTP_INFER)


def _grpc_method(message, worker=None):
    reply = message.SerializeToString()

    async def at_once(request, context):
        return reply

    async def relayed(request, context):
        context.invocation_metadata(), context.peer()
        _INPUTS[: len(_ROW)] = memoryview(request)[-len(_ROW) :]
        worker.run((answered := asyncio.Event()).set)
        await answered.wait()
        context.set_trailing_metadata(_SUCCESS)
        return b"".join([memoryview(reply)[: -len(_ROW)], _OUTPUTS[: len(_ROW)]])

    return grpc.unary_unary_rpc_method_handler(relayed if worker else at_once)


async def _serve(ports, link):
    loop = asyncio.get_running_loop()
    worker = (await loop.connect_accepted_socket(_Worker, link))[1] if link else None
    methods = {
        "ServerMetadata": _grpc_method(pb.ServerMetadataResponse(**_SERVER)),
        "ModelMetadata": _grpc_method(pb.ModelMetadataResponse(**_METADATA)),
        "ModelConfig": _grpc_method(pb.ModelConfigResponse(config=_CONFIG)),
        "ModelInfer": _grpc_method(pb.ModelInferResponse(outputs=[_OUTPUT], raw_output_contents=[_ROW]), worker),
    }
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.aio.server(handlers=[service], options=[("grpc.enable_channelz", 0)])
    server.add_insecure_port(f"127.0.0.1:{ports.grpc_port}")
    await server.start()
    await (await loop.create_server(lambda: _HttpConnection(worker), "127.0.0.1", ports.http_port)).serve_forever()


def _start_worker():
    """It ends when the returned socket closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        multiprocessing.Process(target=_work, args=(theirs, ours)).start()
    return ours


if __name__ == "__main__":
    tune_process()
    uvloop.run(_serve(_ARGUMENTS, _start_worker() if _ARGUMENTS.relay else None))
