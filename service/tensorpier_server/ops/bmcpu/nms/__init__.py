"""Non-maximum suppression."""

from typing import Any

from tensorpier_server.ops.bmcpu.nms.onnx import OnnxNms
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (OnnxNms(),)
