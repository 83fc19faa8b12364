"""What a caller asks of a convolution, and the sizes that follow from it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, NamedTuple

from tensorpier_server.ops.nn.window_params import HeightAndWidth, Padding, Sides, Size
from tensorpier_server.ops.param_types import Choice

_NO_PADDING = Sides(0, 0, 0, 0)
EVERY_PIXEL = Size(1, 1)
WEIGHTS = 1  # their place among the inputs


class Algorithm(IntEnum):
    AUTO = 0
    FT8X8 = 1
    FT16X16 = 2
    WT8X8 = 3
    IMPLICIT_GEMM = 4
    DIRECT = 5
    WT8X8_FP16 = 6


class Activation(IntEnum):
    IDENTITY = 0
    RELU = 1
    NONE = 0


@dataclass(frozen=True, kw_only=True)
class _NnpackChoice(Choice):
    """Also takes a name as NNPACK's header spells it, and null for the member that is 0."""

    prefix: str

    def convert(self, value: object) -> int | None:
        if isinstance(value, str):
            value = value.lower().removeprefix(self.prefix)
        return super().convert(0 if value is None else value)


@dataclass(frozen=True)
class Params:
    padding: Annotated[
        Sides,
        Padding("Zeros around each image: one number, [height, width], or [top, right, bottom, left] as in NNPACK."),
    ] = _NO_PADDING
    stride: Annotated[Size, HeightAndWidth("The step between windows: one number, or [height, width].")] = EVERY_PIXEL
    activation: Annotated[
        Activation,
        _NnpackChoice(
            'Applied after the bias. "none" and null mean identity.', among=Activation, prefix="nnp_activation_"
        ),
    ] = Activation.IDENTITY
    algorithm: Annotated[
        Algorithm,
        _NnpackChoice("How the CPU backend computes it.", among=Algorithm, prefix="nnp_convolution_algorithm_"),
    ] = Algorithm.AUTO


class Layer(NamedTuple):
    """The sizes of one call. `filters` are the output's channels."""

    batch: int
    channels: int
    height: int
    width: int
    filters: int
    kernel_height: int
    kernel_width: int
    top: int
    left: int
    stride_height: int
    stride_width: int
    out_height: int
    out_width: int

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.filters, self.out_height, self.out_width
