"""The params of `matmul`, and the numbers for each column that they amount to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.nn.ascend.modes import DualDst, Hf32Mode, Mode, ReluPre, SaturationParams, UnitFlag
from tensorpier_server.ops.nn.ascend.quant_modes import NO_QUANT, QUANT_MODES, QuantMode, QuantModeName
from tensorpier_server.ops.param_types import Bool, Float32, Int32, Int64, ParamType

_FACTOR_MASK = 0xFFFFE000
_SMALLEST_NORMAL = 2.0**-126


class Hf32Switch(Mode):
    def convert(self, value: object) -> int | None:
        # False must not pass for 0, which is a mode.
        if value is None or value is False or (isinstance(value, str) and value.lower() in ("none", "disable")):
            return Hf32Mode.OFF
        return Hf32Mode.NEAREST_AWAY if value is True else super().convert(value)


class Factor(Float32):
    expected = "0 or a normal float32 (no inf, NaN or subnormal)"

    def convert(self, value: object) -> float | None:
        single = super().convert(value)
        return single if single is not None and (value == 0 or _SMALLEST_NORMAL <= abs(single) < np.inf) else None


@dataclass(frozen=True, kw_only=True)
class PerColumn(ParamType):
    """One number for every column, or one for each. The op gets a tuple."""

    entry: ParamType

    packing = ""

    @property
    def type_name(self) -> str:
        return f"{self.entry.type_name}[]"

    @property
    def expected(self) -> str:
        return f"{self.entry.expected}, or a list of them"

    def convert(self, value: object) -> tuple[Any, ...] | None:
        entries = tuple(map(self.entry.convert, value if isinstance(value, list | tuple) else [value]))
        return None if None in entries else entries


class Word(Int64):
    type_name = "uint64"


class Columns(NamedTuple):
    """Each array has one entry, or one for each column."""

    scale: Array
    alpha: Array
    offset: Array
    shift: Array  # 0 where the accumulator is left as it is
    signed: bool


@dataclass(frozen=True, kw_only=True)
class MatmulParams(SaturationParams):
    hf32: Annotated[
        Hf32Mode,
        Hf32Switch(
            "How FP32 inputs are rounded to HF32.",
            among=Hf32Mode,
            prefix="HF32_",
            alias=("hf32_round_mode", "hf32_mode"),
        ),
    ] = Hf32Mode.OFF
    hf32_bits: Annotated[int, Int32("HF32's mantissa: 10 bits on the 950, 11 on A2/A3.", minimum=10, maximum=11)] = 10
    relu_pre: Annotated[
        ReluPre,
        Mode(
            "What multiplies negative sums: the scale, 0, or `alpha`.", among=ReluPre, alias=("relu_pre_mode", "relu")
        ),
    ] = ReluPre.NONE
    alpha: Annotated[
        tuple[float, ...] | None,
        PerColumn(
            "One for SCALAR, or a list for VECTOR. It replaces the scale.",
            entry=Factor(""),
            alias=("alphas", "relu_alpha"),
        ),
    ] = None
    quant: Annotated[str, QuantModeName(f"{', '.join(QUANT_MODES)}.", alias=("quant_mode", "quant_pre"))] = (
        NO_QUANT.name
    )
    scale: Annotated[
        tuple[float, ...] | None,
        PerColumn("One, or a list for a V mode. The default is 1.", entry=Factor(""), alias=("scales", "quant_scale")),
    ] = None
    offset: Annotated[
        tuple[int, ...] | None,
        PerColumn(
            "Likewise, from -256 to 255. Only 8-bit integer results use it. The default is 0.",
            entry=Int32("", minimum=-256, maximum=255),
            alias=("offsets", "quant_offset"),
        ),
    ] = None
    signed: Annotated[bool | None, Bool("Whether 8-bit integer results are INT8, the default, or UINT8.")] = None
    quant_word: Annotated[
        tuple[int, ...] | None,
        PerColumn(
            "The 64-bit parameter word, or a list for a V mode, in place of `scale`, `offset` and `signed`.",
            entry=Word("", minimum=0, maximum=2**64 - 1),
            alias="quant_words",
        ),
    ] = None
    dual_dst: Annotated[
        DualDst,
        Mode("Splits the result in two.", among=DualDst, prefix="DUAL_DST_", alias="dual_dst_mode"),
    ] = DualDst.DISABLE
    unit_flag: Annotated[
        UnitFlag,
        Mode("On a chip it changes timing. It changes no value.", among=UnitFlag, alias="unit_flag_mode"),
    ] = UnitFlag.DISABLE

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dual_dst and (self.relu_pre or self.quant_mode is not NO_QUANT):
            raise Cause.BAD_REQUEST.error("param dual_dst cannot be combined with a quant or relu_pre mode")
        if (self.alpha is not None) != (self.relu_pre in (ReluPre.SCALAR, ReluPre.VECTOR)):
            raise Cause.BAD_REQUEST.error("param alpha is needed for relu_pre SCALAR and VECTOR, and only for those")
        if self.relu_pre is ReluPre.SCALAR and len(self.alpha or ()) != 1:
            raise Cause.BAD_REQUEST.error("relu_pre SCALAR takes one alpha; VECTOR takes one for each column")
        for name, entries in self._quant_lists.items():
            if not self.quant_mode.scaled:
                raise Cause.BAD_REQUEST.error(f"the quant mode {self.quant} takes no {name}")
            if not self.quant_mode.per_column and len(entries) != 1:
                raise Cause.BAD_REQUEST.error(f"{self.quant} takes one {name}; V{self.quant} takes one for each column")
        if self.quant_word is not None:
            if (self.scale, self.offset, self.signed) != (None, None, None):
                raise Cause.BAD_REQUEST.error("param quant_word cannot be combined with scale, offset or signed")
            if len({word >> 46 & 1 for word in self.quant_word}) > 1:
                raise Cause.BAD_REQUEST.error("bit 46, for signed output, must be the same in every quant_word")
            if None in map(Factor("").convert, self.columns.scale.tolist()):
                raise Cause.BAD_REQUEST.error(f"the scale in param quant_word must be {Factor.expected}")

    def require_columns(self, count: int) -> None:
        for name, entries in (self._quant_lists | {"alpha": self.alpha}).items():
            if entries is not None and len(entries) not in (1, count):
                raise Cause.BAD_REQUEST.error(f"param {name} has {len(entries)} entries, but b has {count} columns")

    @property
    def quant_mode(self) -> QuantMode:
        return QUANT_MODES[self.quant]

    @cached_property
    def columns(self) -> Columns:
        alpha = _truncated(self.alpha or (0,))
        if not self.quant_word:
            offset, shift = np.array(self.offset or (0,), np.float32), np.zeros(1, np.int32)
            return Columns(_truncated(self.scale or (1,)), alpha, offset, shift, self.signed is not False)
        words = np.array(self.quant_word, np.uint64).view(np.int64)
        return Columns(
            scale=(words & _FACTOR_MASK).astype(np.uint32).view(np.float32),
            alpha=alpha,
            offset=((words >> 37 & 0xFF) - (words >> 37 & 0x100)).astype(np.float32),
            shift=((words >> 36 & 1) * (1 + (words >> 32 & 0xF))).astype(np.int32),
            signed=bool(words[0] >> 46 & 1),
        )

    @property
    def _quant_lists(self) -> dict[str, tuple[float, ...]]:
        named = {"scale": self.scale, "offset": self.offset, "quant_word": self.quant_word}
        return {name: entries for name, entries in named.items() if entries is not None}


def _truncated(factors: tuple[float, ...]) -> Array:
    return (np.array(factors, np.float32).view(np.uint32) & _FACTOR_MASK).view(np.float32)
