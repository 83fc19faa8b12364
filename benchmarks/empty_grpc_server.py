"""grpc.aio answering every call with fixed bytes: the most that any server built on it could reach."""

import argparse
import asyncio

import grpc
import uvloop

from tensorpier.protocol import inference_pb as pb

_X, _Y = ({"name": name, "datatype": "FP32", "shape": [-1, -1]} for name in "xy")
_REPLIES = {
    "ServerMetadata": pb.ServerMetadataResponse(name="empty"),
    "ModelMetadata": pb.ModelMetadataResponse(name="identity", inputs=[_X], outputs=[_Y]),
    "ModelConfig": pb.ModelConfigResponse(config={"name": "identity", "max_batch_size": 64}),
    "ModelInfer": pb.ModelInferResponse(outputs=[{**_Y, "shape": [1, 16]}], raw_output_contents=[bytes(64)]),
}


def _always(reply):
    async def answer(request, context):
        return reply

    return grpc.unary_unary_rpc_method_handler(answer)


async def _say_ready(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
    writer.close()


async def _serve(ports):
    handlers = {name: _always(reply.SerializeToString()) for name, reply in _REPLIES.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)]
    )
    server.add_insecure_port(f"127.0.0.1:{ports.grpc_port}")
    await server.start()
    await (await asyncio.start_server(_say_ready, "127.0.0.1", ports.http_port)).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--http-port", type=int)
    parser.add_argument("--grpc-port", type=int)
    uvloop.run(_serve(parser.parse_args()))
