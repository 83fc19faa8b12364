"""Sorting, element-wise functions and random numbers."""

from typing import Any

from tensorpier_server.ops.bmcpu.numeric.debug import Debug
from tensorpier_server.ops.bmcpu.numeric.division import Binary
from tensorpier_server.ops.bmcpu.numeric.mxnet_sorting import Argsort, TopKMx
from tensorpier_server.ops.bmcpu.numeric.random_numbers import RandomUniform, RandomUniformInt
from tensorpier_server.ops.bmcpu.numeric.sorting import SortPerDim, TopK, TopKAscending
from tensorpier_server.ops.bmcpu.numeric.unary import Unary
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (
    Argsort(),
    TopK(),
    TopKAscending(),
    TopKMx(),
    SortPerDim(),
    Unary(),
    Binary(),
    RandomUniform(),
    RandomUniformInt(),
    Debug(),
)
