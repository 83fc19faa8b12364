"""Regions of interest."""

from typing import Any

from tensorpier_server.ops.bmcpu.regions.roi_align import PytorchRoiAlign
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (PytorchRoiAlign(),)
