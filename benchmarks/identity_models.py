"""An identity model for each server."""

import json

import onnx
from onnx import helper

_CONFIG = """
max_batch_size: 64
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
"""
_TRITON_MODEL = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        tensors = (utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [utils.InferenceResponse([utils.Tensor("y", x)]) for x in tensors]
"""
_MLSERVER_MODEL = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Identity(MLModel):
    async def predict(self, request):
        x = NumpyCodec.decode_input(request.inputs[0])
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", x)])
"""


def as_onnx():
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "length"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def write(folder):
    """Makes the model folders `tensorpier`, `triton`, `batching` and `mlserver`."""
    for server, config, file, content in (
        ("tensorpier", "", "model.onnx", as_onnx()),
        ("triton", 'backend: "python"', "model.py", _TRITON_MODEL.encode()),
        ("batching", 'backend: "python" dynamic_batching { }', "model.py", _TRITON_MODEL.encode()),
    ):
        (folder / server / "identity/1").mkdir(parents=True)
        (folder / server / "identity/1" / file).write_bytes(content)
        (folder / server / "identity/config.pbtxt").write_text(config + _CONFIG)
    (model := folder / "mlserver/identity").mkdir(parents=True)
    (model / "model.py").write_text(_MLSERVER_MODEL)
    (model / "model-settings.json").write_text(json.dumps({"name": "identity", "implementation": "model.Identity"}))
