"""The vendor's `QuantMode_t`. It publishes no numbers for them, so they go by name."""

from typing import NamedTuple

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.nn.ascend.modes import bare_name
from tensorpier_server.ops.param_types import ParamType


class QuantMode(NamedTuple):
    name: str
    accumulator: ElementType | None = None  # None for either
    result: ElementType | None = None  # None for the accumulator's; INT8 also stands for UINT8
    scaled: bool = False
    per_column: bool = False


NO_QUANT = QuantMode("NoQuant")
_UNSCALED = (
    NO_QUANT,
    QuantMode("F322F16", ElementType.FP32, ElementType.FP16),
    QuantMode("F322BF16", ElementType.FP32, ElementType.BF16),
)
_SCALED = {
    "DEQF16": (ElementType.INT32, ElementType.FP16),
    "REQ8": (ElementType.INT32, ElementType.INT8),
    "QS322BF16_PRE": (ElementType.INT32, ElementType.BF16),
    "QF322B8_PRE": (ElementType.FP32, ElementType.INT8),
    "QF322F16_PRE": (ElementType.FP32, ElementType.FP16),
    "QF322BF16_PRE": (ElementType.FP32, ElementType.BF16),
    "QF322F32_PRE": (ElementType.FP32, ElementType.FP32),
    "QF322FP8_PRE": (ElementType.FP32, ElementType.FP8E4M3),
}
_OFFERED = (
    *_UNSCALED,
    *(
        QuantMode(prefix + name, *types, scaled=True, per_column=bool(prefix))
        for name, types in _SCALED.items()
        for prefix in ("", "V")
    ),
)
QUANT_MODES = {mode.name: mode for mode in _OFFERED}
_SPELLINGS = {name.upper(): name for name in QUANT_MODES} | dict.fromkeys(("NO_QUANT", "NONE"), NO_QUANT.name)
_WITHOUT_FORMULA = {"REQ4": "int4", "QF322S4_PRE": "int4", "QF322HIF8_PRE": "hifloat8"}


class QuantModeName(ParamType):
    type_name = "string"
    packing = ""
    expected = f"one of {', '.join(QUANT_MODES)}"

    def convert(self, value: object) -> str | None:
        if not isinstance(value, str):
            return None
        name = bare_name(value)
        if result := _WITHOUT_FORMULA.get(name.removeprefix("V")):
            raise Cause.NOT_OFFERED.error(f"the quant mode {name} is not offered: no tensor type holds {result}")
        return _SPELLINGS.get(name)
