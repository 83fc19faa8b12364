"""Keeps a core busy for 1 ms, for each batch or for each request."""

import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.batches = "dynamic_batching" in json.loads(args["model_config"])

    def execute(self, requests):
        until = time.perf_counter() + 0.001 * (1 if self.batches else len(requests))
        while time.perf_counter() < until:
            pass
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + 1)]) for x in inputs]
