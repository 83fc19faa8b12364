"""Regions of interest."""

from typing import Any

from tensorpier_server.ops.bmcpu.regions.crop_and_resize import CropAndResize
from tensorpier_server.ops.bmcpu.regions.deformable import DeformPsRoiPooling
from tensorpier_server.ops.bmcpu.regions.fpn import DistributeFpnProposals, DistributeFpnProposalsRoiAlignConcat
from tensorpier_server.ops.bmcpu.regions.roi_align import PytorchRoiAlign, RoiAlign
from tensorpier_server.ops.bmcpu.regions.roi_pooling import RoiPooling
from tensorpier_server.ops.definition import OpDefinition

DEFINITIONS: tuple[OpDefinition[Any], ...] = (
    RoiPooling(),
    RoiAlign(),
    CropAndResize(),
    DistributeFpnProposals(),
    DistributeFpnProposalsRoiAlignConcat(),
    PytorchRoiAlign(),
    DeformPsRoiPooling(),
)
