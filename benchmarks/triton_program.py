"""The `model.py` with which Triton's Python backend runs a `.pt2` file: eagerly, with torch's defaults."""

import json
import sys
from pathlib import Path

SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
# Triton's stub ignores PYTHONPATH. It needs its own numpy, and takes torch from the benchmark's environment.
sys.path[:0] = SETTINGS["path"]

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402
from torch.export.passes import move_to_device_pass  # noqa: E402


class TritonPythonModel:
    """Triton looks for a class of this name."""

    def initialize(self, arguments):
        if SETTINGS["device"] != "cpu":
            torch.set_num_threads(1)
        self._module = move_to_device_pass(torch.export.load(SETTINGS["file"]), SETTINGS["device"]).module()

    @torch.inference_mode()
    def execute(self, requests):
        rows = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        batch = [_padded_batch([each[name] for each in rows]) for name in SETTINGS["inputs"]]
        y = self._module(*(torch.from_numpy(array).to(SETTINGS["device"]) for array in batch))["y"].cpu().numpy()
        ends = np.cumsum([len(each["x"]) for each in rows])
        return [triton.InferenceResponse([triton.Tensor("y", part)]) for part in np.split(y, ends[:-1])]


def _padded_batch(arrays):
    longest = max(array.shape[1] for array in arrays)
    return np.concatenate(
        [each if each.shape[1] == longest else np.pad(each, [(0, 0), (0, longest - each.shape[1])]) for each in arrays]
    )
