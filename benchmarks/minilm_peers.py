"""MiniLM on Triton and on MLServer, each with its defaults: one copy of the model, on every core."""

import contextlib
import json
import tempfile
from pathlib import Path

from benchmarks import minilm, servers
from benchmarks.shared_server import MINILM

_TRITON_CONFIG = """
backend: "python"
max_batch_size: 64
input [
  { name: "input_ids" data_type: TYPE_INT64 dims: [ -1 ] },
  { name: "attention_mask" data_type: TYPE_INT64 dims: [ -1 ] },
  { name: "token_type_ids" data_type: TYPE_INT64 dims: [ -1 ] }
]
output [ { name: "last_hidden_state" data_type: TYPE_FP32 dims: [ -1, 384 ] } ]
"""
_TRITON_MODEL = """
import numpy
import onnxruntime
import triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, arguments):
        self.session = onnxruntime.InferenceSession({file!r})

    def execute(self, requests):
        given = [{{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}} for request in requests]
        joined = {{name: numpy.concatenate([each[name] for each in given]) for name in given[0]}}
        [states] = self.session.run(None, joined)
        parts = numpy.split(states, len(requests))  # those that are batched here have one row each
        return [utils.InferenceResponse([utils.Tensor("last_hidden_state", part)]) for part in parts]
"""
_MLSERVER_MODEL = """
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class MiniLM(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession({file!r})
        return True

    async def predict(self, request):
        [states] = self.session.run(None, {{tensor.name: NumpyCodec.decode_input(tensor) for tensor in request.inputs}})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("last_hidden_state", states)])
"""


@contextlib.contextmanager
def _model_folder(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            path = Path(folder, MINILM, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        yield Path(folder)


@contextlib.contextmanager
def triton(batching=False):
    code = _TRITON_MODEL.format(file=minilm.download())
    files = {"config.pbtxt": _TRITON_CONFIG + "dynamic_batching { }" * batching, "1/model.py": code}
    with _model_folder(files) as folder, servers.triton(folder) as server:
        yield server


@contextlib.contextmanager
def mlserver():
    settings = json.dumps({"name": MINILM, "implementation": "model.MiniLM"})
    files = {"model-settings.json": settings, "model.py": _MLSERVER_MODEL.format(file=minilm.download())}
    with _model_folder(files) as folder, servers.mlserver(folder, MINILM) as server:
        yield server
