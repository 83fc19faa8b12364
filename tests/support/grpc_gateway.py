"""A gRPC gateway with the usual limit of 4 MiB a message, which notes what passes through it."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc

from tensorpier.protocol import accelerator_pb as pb

NEW_METHODS = ("Pipeline", "Transfer", "OfferLocal")


class Gateway(grpc.GenericRpcHandler):
    """Calls go to the servers in turn. `rewrite` has a function on the replies of some methods."""

    def __init__(self, *servers, older=False, rewrite=None):
        self.methods, self.messages, self.bytes = [], 0, 0
        self._older, self._rewrite = older, rewrite or {}
        options = [("grpc.max_receive_message_length", -1)] if older else []
        self._channels = [grpc.insecure_channel(server.address("grpc"), options) for server in servers]
        self._turns = itertools.cycle(self._channels)
        self._server = grpc.server(ThreadPoolExecutor(32), [self], options=options)
        self.url = f"grpc://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
        for channel in self._channels:
            channel.close()

    def service(self, details):
        name = details.method.rpartition("/")[2]
        self.methods.append(name)
        if self._older and name in NEW_METHODS:
            return None
        return grpc.stream_stream_rpc_method_handler(lambda *call: self._forward(details.method, name, *call))

    def _forward(self, path, name, requests, context):
        def counted():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    self.messages += 1
                    self.bytes += len(request)
                    yield _without_new_fields(name, request) if self._older else request

        call = next(self._turns).stream_stream(path)(counted(), metadata=context.invocation_metadata())
        context.add_callback(call.cancel)
        with contextlib.suppress(grpc.RpcError):
            for reply in call:
                self.bytes += len(reply)
                yield self._rewrite.get(name, bytes)(reply)
        context.set_trailing_metadata(call.trailing_metadata() or ())
        context.set_code(call.code())
        context.set_details(call.details())


def _without_new_fields(method, wire):
    if method not in ("Infer", "RunOp"):
        return wire
    request = (pb.InferRequest if method == "Infer" else pb.OpRequest).FromString(wire)
    request.reply_limit = 0
    return request.SerializeToString()
