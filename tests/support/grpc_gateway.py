"""A gRPC gateway with the usual limit of 4 MiB a message, which notes what passes through it."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc


class Gateway(grpc.GenericRpcHandler):
    """Calls go to the servers in turn. `rewrite` has a function on the replies of some methods."""

    def __init__(self, *servers, denied=(), rewrite=None):
        self.methods, self.messages, self.bytes = [], 0, 0
        self._denied, self._rewrite = denied, rewrite or {}
        self._channels = [grpc.insecure_channel(server.address("grpc")) for server in servers]
        self._turns = itertools.cycle(self._channels)
        self._server = grpc.server(ThreadPoolExecutor(32), [self])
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
        if name in self._denied:
            return None
        return grpc.stream_stream_rpc_method_handler(lambda *call: self._forward(details.method, name, *call))

    def _forward(self, path, name, requests, context):
        def counted():
            with contextlib.suppress(grpc.RpcError):
                for request in requests:
                    self.messages += 1
                    self.bytes += len(request)
                    yield request

        call = next(self._turns).stream_stream(path)(counted(), metadata=context.invocation_metadata())
        context.add_callback(call.cancel)
        with contextlib.suppress(grpc.RpcError):
            for reply in call:
                self.bytes += len(reply)
                yield self._rewrite.get(name, bytes)(reply)
        context.set_trailing_metadata(call.trailing_metadata() or ())
        context.set_code(call.code())
        context.set_details(call.details())
