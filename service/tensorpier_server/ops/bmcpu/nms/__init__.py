"""Non-maximum suppression."""

from typing import Any

from tensorpier_server.ops.bmcpu.nms.caffe2 import BoxWithNmsLimit
from tensorpier_server.ops.bmcpu.nms.mxnet import BoxNms
from tensorpier_server.ops.bmcpu.nms.onnx import OnnxNms
from tensorpier_server.ops.bmcpu.nms.paddle import PaddleMatrixNms, PaddleMulticlassNms
from tensorpier_server.ops.bmcpu.nms.tensorflow import NonMaxSuppression, TensorflowNmsV5
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (
    BoxNms(),
    NonMaxSuppression(),
    TensorflowNmsV5(),
    BoxWithNmsLimit(),
    OnnxNms(),
    PaddleMulticlassNms(),
    PaddleMatrixNms(),
)
