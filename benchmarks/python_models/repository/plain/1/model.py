"""Reads what a request and a config tell a model, and returns numbers, strings and errors."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils
from wording import shout


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.dtype = pb_utils.triton_string_to_numpy(pb_utils.get_output_config_by_name(config, "sum")["data_type"])
        self.facts = {name: args[name] for name in ("model_name", "model_version", "model_instance_kind")}
        self.facts |= {name: config[name] for name in ("max_batch_size", "parameters")}
        words = pb_utils.get_input_config_by_name(config, "words")
        self.facts["words"] = [words[name] for name in ("data_type", "dims", "optional", "allow_ragged_batch")]
        self.facts["decoupled"] = pb_utils.using_decoupled_model_transaction_policy(config)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x, words = (pb_utils.get_input_tensor_by_name(request, name) for name in ("x", "words"))
        if x.as_numpy().min() < 0:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("negative", pb_utils.TritonError.INVALID_ARG))
        if x.as_numpy().max() > 1000:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("too much"))
        facts = self.facts | {
            "id": request.request_id(),
            "request_parameters": json.loads(request.parameters()),
            "wanted": sorted(request.requested_output_names()),
            "shape": list(x.shape()),
        }
        rows = len(x.as_numpy())
        said = np.full((rows, 1), b"", object) if words is None else np.vectorize(shout, [object])(words.as_numpy())
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("sum", x.as_numpy().sum(1, keepdims=True).astype(self.dtype)),
                pb_utils.Tensor.from_dlpack("same", x.to_dlpack()),
                pb_utils.Tensor("shouted", said),
                pb_utils.Tensor("facts", np.full((rows, 1), json.dumps(facts, sort_keys=True), object)),
            ]
        )
