"""Ascend's numerics."""

from typing import Any

from tensorpier_server.ops.nn.ascend.cast import Cast
from tensorpier_server.ops.nn.ascend.matmul import Matmul
from tensorpier_server.ops.nn.definition import DeviceOpDefinition

DEFINITIONS: tuple[DeviceOpDefinition[Any], ...] = (Cast(), Matmul())
