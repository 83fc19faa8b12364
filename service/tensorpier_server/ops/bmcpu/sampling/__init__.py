"""Pooling, resizing and sampling of whole images."""

from typing import Any

from tensorpier_server.ops.bmcpu.sampling.affine import AffineGridGenerator, AffineGridSampler
from tensorpier_server.ops.bmcpu.sampling.deformable import DeformGather, PaddleDeformConv
from tensorpier_server.ops.bmcpu.sampling.grid import GridSampler
from tensorpier_server.ops.bmcpu.sampling.pooling import AdaptiveAveragePool, AdaptiveAveragePool3d, AdaptiveMaxPool
from tensorpier_server.ops.bmcpu.sampling.resize import ResizeInterpolation
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (
    AdaptiveAveragePool(),
    AdaptiveAveragePool3d(),
    AdaptiveMaxPool(),
    ResizeInterpolation(),
    AffineGridGenerator(),
    GridSampler(),
    AffineGridSampler(),
    DeformGather(),
    PaddleDeformConv(),
)
