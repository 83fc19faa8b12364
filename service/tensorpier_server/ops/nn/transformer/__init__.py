"""InfiniCore's transformer ops."""

from typing import Any

from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.transformer.attention import Attention, CausalSoftmax
from tensorpier_server.ops.nn.transformer.elementwise import Rope, Swiglu
from tensorpier_server.ops.nn.transformer.gemm import Gemm
from tensorpier_server.ops.nn.transformer.norms import AddRmsNorm, RmsNorm
from tensorpier_server.ops.nn.transformer.rearrange import Rearrange
from tensorpier_server.ops.nn.transformer.sampling import RandomSample

DEFINITIONS: tuple[DeviceOpDefinition[Any], ...] = (
    Gemm(),
    RmsNorm(),
    AddRmsNorm(),
    Rope(),
    Swiglu(),
    CausalSoftmax(),
    Attention(),
    RandomSample(),
    Rearrange(),
)
