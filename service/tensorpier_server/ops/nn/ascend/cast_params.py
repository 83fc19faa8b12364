"""The params of `cast`."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from tensorpier.protocol.documents import OpParam
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.nn.ascend.formats import FORMATS, FP8
from tensorpier_server.ops.nn.ascend.modes import Mode, RoundMode, SaturationParams, bare_name
from tensorpier_server.ops.param_types import Int32, ParamType

# Beside what `ElementType.named` knows: numpy's and torch's names, InfiniCore's without their prefix, and Ascend C's.
_OTHER_NAMES = {
    **{element.dtype.name.upper(): element for element in ElementType},
    **{element.infini.name: element for element in FORMATS if element.infini is not None},
    **dict.fromkeys(("FP8", "FLOAT8", "E4M3", "E4M3FN", "FP8_E4M3", "FP8_E4M3FN", "FP8E4M3FN"), ElementType.FP8E4M3),
    **dict.fromkeys(("E5M2", "FP8_E5M2"), ElementType.FP8E5M2),
    **dict.fromkeys(("FLOAT", "SINGLE"), ElementType.FP32),
    "HALF": ElementType.FP16,
    "DOUBLE": ElementType.FP64,
}


class NumericType(ParamType):
    type_name = "string"
    packing = ""
    expected = 'the name of a type, such as "FP16"'

    def convert(self, value: object) -> ElementType | None:
        if not isinstance(value, str):
            return None
        element = _OTHER_NAMES.get(bare_name(value).removesuffix("_T")) or ElementType.named(value)
        if element not in FORMATS:
            known = ", ".join(each.name for each in FORMATS)
            raise Cause.BAD_DTYPE.error(f"{element.name} cannot be cast; the types that can are {known}")
        return element


class Position(NamedTuple):
    lane: int
    lanes: int | None  # None if it came as a number, which both of the vendor's enums may have


_POSITIONS = {
    "EVEN": Position(0, 2),
    "ODD": Position(1, 2),
    "DISPERSE_FIRST_QUARTER": Position(0, 4),
    "DISPERSE_SECOND_QUARTER": Position(1, 4),
    "DISPERSE_THIRD_QUARTER": Position(2, 4),
    "DISPERSE_FOURTH_QUARTER": Position(3, 4),
}


class Lane(ParamType):
    type_name = "int32"
    packing = "i"
    expected = f"a lane from 0 to 3, or one of {', '.join(_POSITIONS)}"

    def convert(self, value: object) -> Position | None:
        if isinstance(value, str):
            name = bare_name(value, "POSITION_")
            return _POSITIONS.get(name) or _POSITIONS.get(f"DISPERSE_{name}")
        lane = Int32("", minimum=0, maximum=3).convert(value)
        return None if lane is None else Position(lane, None)

    def describe(self, name: str, required: bool) -> OpParam:
        described = super().describe(name, required)
        described["choices"] = {choice.lower(): position.lane for choice, position in _POSITIONS.items()}
        return described


@dataclass(frozen=True, kw_only=True)
class CastParams(SaturationParams):
    to: Annotated[ElementType, NumericType('The type of the result, such as "FP16" or "float16".', alias="dtype")]
    round_mode: Annotated[
        RoundMode,
        Mode(
            "NONE and RINT are to the nearest, ties to even. ROUND takes ties away from zero.",
            among=RoundMode,
            prefix="CAST_",
            alias="rounding",
        ),
    ] = RoundMode.RINT
    position: Annotated[
        Position | None,
        Lane(
            "The lane of the last axis that the narrower type uses. Null keeps the shape.",
            alias=("position_mode", "position_quarter_mode", "position_quarter", "quarter", "lane"),
        ),
    ] = None
    source: Annotated[
        ElementType | None, NumericType("The type of x, for a query of shapes with a `position`.", alias="from")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.to in FP8 and self.round_mode not in (RoundMode.NONE, RoundMode.RINT):
            raise Cause.BAD_REQUEST.error(
                f"a cast to {self.to.name} rounds only to nearest-even (RINT), but {self.round_mode.name} came"
            )
