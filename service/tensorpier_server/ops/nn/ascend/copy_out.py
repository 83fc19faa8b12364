"""What a chip does to a product's sums as it copies them out: ReLU and quantisation, in one multiply."""

from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.nn.ascend.conversion import Conversion
from tensorpier_server.ops.nn.ascend.library import Namespace, Tensor, bits_of
from tensorpier_server.ops.nn.ascend.matmul_params import MatmulParams
from tensorpier_server.ops.nn.ascend.modes import ReluPre
from tensorpier_server.ops.operands import INTEGERS

BYTE_TYPES = (ElementType.INT8, ElementType.UINT8)
_BEFORE_OFFSET = (-256, 255)
_AFTER_SHIFT = (-(2**15), 2**15 - 1)


def accumulator_type(inputs: Sequence[ElementType], params: MatmulParams) -> ElementType:
    """Lists and numpy's default integers are wide, so they stand for bytes where the quant mode needs those."""
    summed_exactly = INTEGERS.elements if params.quant_mode.accumulator is ElementType.INT32 else BYTE_TYPES
    return ElementType.INT32 if all(element in summed_exactly for element in inputs) else ElementType.FP32


def result_type(accumulator: ElementType, params: MatmulParams) -> ElementType:
    mode = params.quant_mode
    if mode.accumulator not in (None, accumulator):
        due = "8-bit integers, which sum in INT32" if accumulator is ElementType.FP32 else "floats, which sum in FP32"
        raise Cause.BAD_DTYPE.error(f"the quant mode {mode.name} needs inputs that hold {due}")
    result = mode.result or accumulator
    if result is ElementType.INT32 and params.alpha is not None:
        raise Cause.BAD_DTYPE.error(f"relu_pre {params.relu_pre.name} on INT32 sums needs a quant mode, such as DEQF16")
    return ElementType.UINT8 if result is ElementType.INT8 and not params.columns.signed else result


class CopyOut:
    def __init__(self, xp: Namespace, output: Tensor, accumulator: ElementType, params: MatmulParams) -> None:
        self._xp, self._params = xp, params
        self._result = result_type(accumulator, params)
        self._shifts = accumulator is ElementType.INT32 and params.columns.shift.any()
        # Then `write` makes one pass and no temporaries, so it can take a block of any size.
        self.only_copies = self._result is ElementType.FP32 and not (params.quant_mode.scaled or params.relu_pre)
        if params.quant_mode.scaled or params.alpha is not None:
            self._scale, self._alpha, self._offset, self._shift = (
                xp.broadcast_to(xp.asarray(entries, device=output.device, copy=True), output.shape[-1:])
                for entries in params.columns[:4]
            )

    def write(self, sums: Tensor, target: Tensor, columns: slice) -> None:
        """`target` is a block of the output, in these columns."""
        xp, result = self._xp, self._result
        t = self._multiplied(sums, columns)
        if result in BYTE_TYPES:
            whole = xp.round(xp.clip(xp.where(xp.isnan(t), 0, t), *_BEFORE_OFFSET))
            limits = np.iinfo(result.dtype)
            target[...] = xp.clip(whole + self._offset[columns], limits.min, limits.max)
        elif result in (ElementType.FP32, ElementType.INT32):
            target[...] = t
        else:
            narrow = Conversion(xp, ElementType.FP32, result, self._params.flags_in_force)
            bits_of(xp, target)[...] = narrow(t)

    def _multiplied(self, x: Tensor, columns: slice) -> Tensor:
        xp, params = self._xp, self._params
        if self._shifts:
            x = xp.where(self._shift[columns] > 0, xp.clip(x >> self._shift[columns], *_AFTER_SHIFT), x)
        t = x
        if params.quant_mode.scaled:
            x = xp.asarray(x, dtype=xp.float32)
            t = x * self._scale[columns]
        if params.relu_pre is ReluPre.NONE:
            return t
        return xp.where(x < 0, 0 if params.relu_pre is ReluPre.NORMAL else x * self._alpha[columns], t)
