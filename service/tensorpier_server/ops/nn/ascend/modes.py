"""Ascend C's enums, and the saturation params that both ops take."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated, Any

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.param_types import Bool, Choice
from tensorpier_server.ops.params import Nested

# Far more than any enum has. Without a bound, a long list would hold the server's event loop.
_MOST_MODES = 64


class Hf32Mode(IntEnum):
    OFF = -1  # ours: the vendor has a separate switch
    NEAREST_AWAY = 0
    NEAREST_EVEN = 1
    NEAREST_ZERO = 0  # an old name, which misleads


class RoundMode(IntEnum):
    NONE = 0
    RINT = 1
    FLOOR = 2
    CEIL = 3
    ROUND = 4
    TRUNC = 5
    ODD = 6
    NEAREST_EVEN = 1
    NEAREST_AWAY = 4


class SaturationMode(IntEnum):
    FLOAT = 48
    FLOAT8 = 50
    INT = 53
    CAST = 59


class OverrideStrategy(IntEnum):
    USE_API = 0
    USE_GLOBAL = 1


class ReluPre(IntEnum):
    NONE = 0
    NORMAL = 1
    SCALAR = 2
    VECTOR = 3


class DualDst(IntEnum):
    DISABLE = 0
    SPLIT_M = 1
    SPLIT_N = 2


class UnitFlag(IntEnum):
    DISABLE = 0
    ENABLE_KEEP = 2
    ENABLE_UPDATE = 3


def bare_name(written: str, prefix: str = "") -> str:
    """A member's name in capitals, without its scope (`asc_dual_dst_mode::`) or the prefix that its enum repeats."""
    name = written.replace("::", ".").rpartition(".")[2].upper().replace("-", "_").replace(" ", "_")
    return name.removeprefix("ASC_").removeprefix(prefix)


@dataclass(frozen=True, kw_only=True)
class Mode(Choice):
    """Also takes a name as Ascend C spells it."""

    prefix: str = ""

    def convert(self, value: object) -> int | None:
        return super().convert(bare_name(value, self.prefix) if isinstance(value, str) else value)


class Modes(Mode):
    """One, or a list. The op gets a tuple."""

    def convert(self, value: object) -> Any:
        given = value if isinstance(value, list | tuple) else [value]
        members = tuple(map(super().convert, given[: _MOST_MODES + 1]))
        return None if None in members or len(members) > _MOST_MODES else members


@dataclass(frozen=True)
class SaturationFlags:
    float: Annotated[bool, Bool("FLOAT: 8- and 16-bit float results clamp to ±max, and NaN becomes 0.")] = False
    float8: Annotated[bool, Bool("FLOAT8: off keeps NaN in an FP8 result while FLOAT saturates.")] = True
    int: Annotated[bool, Bool("INT: it governs integer arithmetic, and changes no value here.")] = False
    cast: Annotated[bool, Bool("CAST: a cast to integers clamps; off keeps the low bits.")] = True


@dataclass(frozen=True, kw_only=True)
class SaturationParams:
    saturate: Annotated[bool | None, Bool("This call's own flag. Under USE_API it stands for FLOAT and CAST.")] = None
    saturation: Annotated[SaturationFlags, Nested(SaturationFlags, offset=0)]
    saturation_mode: Annotated[
        tuple[SaturationMode, ...] | None,
        Modes(
            "A flag of `saturation` to turn on, or a list of them.",
            among=SaturationMode,
            prefix="SATURATION_",
            alias="saturation_modes",
        ),
    ] = None
    override_strategy: Annotated[
        OverrideStrategy | None,
        Mode(
            "Whether `saturate` or `saturation` decides. The default is USE_API if `saturate` is given.",
            among=OverrideStrategy,
            alias=("strategy", "override"),
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.override_strategy is OverrideStrategy.USE_API and self.saturate is None:
            raise Cause.BAD_REQUEST.error("with USE_API the call's own flag decides, so param saturate is needed")

    @property
    def flags_in_force(self) -> SaturationFlags:
        register = replace(self.saturation, **{mode.name.lower(): True for mode in self.saturation_mode or ()})
        if self.saturate is None or self.override_strategy is OverrideStrategy.USE_GLOBAL:
            return register
        return replace(register, float=self.saturate, cast=self.saturate)
