"""NNPACK's convolution."""

from typing import Any

from tensorpier_server.ops.nn.conv.conv2d import Conv2d
from tensorpier_server.ops.nn.definition import DeviceOpDefinition

DEFINITIONS: tuple[DeviceOpDefinition[Any], ...] = (Conv2d(),)
