"""NNPACK's convolution."""

from typing import Any

from tensorpier_server.ops.nn.definition import DeviceOpDefinition

DEFINITIONS: tuple[DeviceOpDefinition[Any], ...] = ()
