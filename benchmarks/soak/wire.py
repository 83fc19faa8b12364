"""Requests without the SDK: JSON on a bare socket, and Triton's own gRPC messages."""

import asyncio
import contextlib
import json
import re
import socket
import struct

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from tensorpier._calls import ConnectionLostError
from tensorpier.protocol.errors import Cause

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def _error(status, message):
    return next(cause for cause in Cause if cause.status.wire_name == status).error(message)


def _described(name, array):
    return {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}


def _post(key, path, document):
    body = json.dumps(document)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def json_request(key, model, inputs, **parameters):
    tensors = [_described(name, array) | {"data": array.ravel().tolist()} for name, array in inputs.items()]
    return _post(key, f"/v2/models/{model}/infer", {"inputs": tensors, "parameters": parameters})


def chat_request(key, model, messages, **fields):
    return _post(key, "/v1/chat/completions", {"model": model, "messages": messages, "stream": True, **fields})


async def chat_pieces(reader):
    head, unread = await reader.readuntil(b"\r\n\r\n"), b""
    assert head.startswith(b"HTTP/1.1 200"), head
    while size := int(await reader.readuntil(b"\r\n"), 16):
        *events, unread = (unread + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                chunk = json.loads(event.removeprefix(b"data: "))
                assert "choices" in chunk, chunk
                yield "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])


async def json_reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    reply = json.loads(await reader.readexactly(int(_CONTENT_LENGTH.search(head)[1])) or "{}")
    if "error" in reply:
        raise _error(reply["odla_status"], reply["error"])
    return {
        each["name"]: np.array(each["data"], triton_to_np_dtype(each["datatype"])).reshape(each["shape"])
        for each in reply.get("outputs", ())
    }


@contextlib.asynccontextmanager
async def http_connection(server):
    """It ends with a reset, as when its host goes down."""
    reader, writer = await asyncio.open_connection(*server.addresses["http"].split(":"))
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    try:
        yield reader, writer
    except (ConnectionError, asyncio.IncompleteReadError) as failure:
        raise ConnectionLostError.at(server.addresses["http"], failure) from None
    finally:
        writer.transport.abort()


async def load(server, key, model, config):
    document = {"parameters": {} if config is None else {"config": config}}
    async with http_connection(server) as (reader, writer):
        writer.write(_post(key, f"/v2/repository/models/{model}/load", document))
        await json_reply(reader)


@contextlib.asynccontextmanager
async def grpc_stream(server, key):
    """On a connection of its own, which is closed whatever is pending."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(server.addresses["grpc"], options) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        stream = stub.ModelStreamInfer(metadata=[("authorization", f"Bearer {key}")])
        try:
            yield stream
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # gRPC reports a write that meets the stream's end as INTERNAL.
            code, details = await stream.code(), await stream.details()
            if code is grpc.StatusCode.UNAVAILABLE or details == "Internal error from Core":
                raise ConnectionLostError.at(server.addresses["grpc"], details) from None
            raise


def stream_request(model, inputs):
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[_described(name, array) for name, array in inputs.items()],
        raw_input_contents=[array.tobytes() for array in inputs.values()],
    )


async def stream_reply(stream):
    reply = await stream.read()
    response = reply.infer_response
    if reply.error_message:
        raise _error(response.parameters["odla_status"].string_param, reply.error_message)
    return {each.name: InferResult(response).as_numpy(each.name) for each in response.outputs}
