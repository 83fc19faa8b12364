"""Sorting, element-wise functions and random numbers."""

from typing import Any

from tensorpier_server.ops.bmcpu.numeric.sorting import TopK
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (TopK(),)
