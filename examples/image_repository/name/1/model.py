"""Names the likeliest class of each image, from the file of labels beside the config."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.labels = np.array(Path(args["model_repository"], "labels.txt").read_bytes().splitlines(), object)

    def execute(self, requests):
        responses = []
        for request in requests:
            logits = pb_utils.get_input_tensor_by_name(request, "logits").as_numpy()
            names = self.labels[logits.argmax(axis=1, keepdims=True)]
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("name", names)]))
        return responses
