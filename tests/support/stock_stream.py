"""A stream of unmodified tritonclient, whose replies are taken one at a time."""

import queue

import numpy as np
import tritonclient.grpc

from tests.support.stock_client import StockClient


class StockStream:
    def __init__(self, server, **headers):
        self.stock = StockClient(server, "grpc")
        self.client = tritonclient.grpc.InferenceServerClient(server.address("grpc"))
        self._replies = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: self._replies.put(error or result), headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()

    def send(self, model, inputs, **options):
        if isinstance(inputs, dict):
            inputs = [self.stock.tensor(name, np.asarray(array)) for name, array in inputs.items()]
        self.client.async_stream_infer(model, inputs, **options)

    def reply(self):
        """A result, or the exception that the callback was given."""
        return self._replies.get(timeout=60)
