"""Adds up each sequence's inputs, in a total that it keeps by the request's place in the batch."""

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.totals = {}

    def execute(self, requests):
        responses = []
        for place, request in enumerate(requests):
            x, start, end, ready, number = (
                pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
                for name in ("x", "START", "END", "READY", "ID")
            )
            if not ready:
                responses.append(pb_utils.InferenceResponse([]))
                continue
            self.totals[place] = x + (0 if start else self.totals[place])
            told = [self.totals[place], start, end, number, request.correlation_id(), request.flags()]
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("told", np.int64([told]))]))
        return responses
