"""The ops of Sophgo's bmcpu library, under its op numbers and with its param structs."""

from typing import Any

from tensorpier_server.ops.bmcpu.indexing import Gather
from tensorpier_server.ops.bmcpu.nms import OnnxNms
from tensorpier_server.ops.bmcpu.regions import PytorchRoiAlign
from tensorpier_server.ops.bmcpu.sorting import TopK
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (Gather(), OnnxNms(), PytorchRoiAlign(), TopK())
