"""Calls other models in each way, and has no config but what it completes itself."""

import asyncio

import numpy as np
import triton_python_backend_utils as pb_utils


def values(response, name):
    return pb_utils.get_output_tensor_by_name(response, name).as_numpy().ravel().tolist()


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1, -1]})
        config.add_output({"name": "found", "data_type": "TYPE_INT64", "dims": [-1]})
        config.set_max_batch_size(0)
        return config

    async def execute(self, requests):
        return [await self.respond(request) for request in requests]

    async def respond(self, request):
        def call():
            x = pb_utils.get_input_tensor_by_name(request, "x")
            return pb_utils.InferenceRequest(model_name="plain", requested_output_names=["sum"], inputs=[x])

        if (first := call().exec()).has_error():
            return pb_utils.InferenceResponse(
                error=pb_utils.TritonError(first.error().message(), pb_utils.TritonError.INVALID_ARG)
            )
        found = values(first, "sum")
        for response in await asyncio.gather(call().async_exec(), call().async_exec()):
            found += values(response, "sum")
        count = [pb_utils.Tensor("count", np.int32([3]))]
        many = pb_utils.InferenceRequest(model_name="decoupled", requested_output_names=["square"], inputs=count)
        for response in many.exec(decoupled=True):
            found += values(response, "square") if response.output_tensors() else []
        return pb_utils.InferenceResponse([pb_utils.Tensor("found", np.int64(found))])
