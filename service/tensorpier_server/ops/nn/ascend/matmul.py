"""A matrix product with the numerics of Ascend's cube unit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.nn.ascend.copy_out import CopyOut, accumulator_type, result_type
from tensorpier_server.ops.nn.ascend.formats import NUMBERS_AND_FP8
from tensorpier_server.ops.nn.ascend.library import Library, Numpy, Tensor
from tensorpier_server.ops.nn.ascend.matmul_params import MatmulParams
from tensorpier_server.ops.nn.ascend.modes import DualDst, Hf32Mode
from tensorpier_server.ops.nn.ascend.rounding import to_hf32
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.tiles import Tile, parts
from tensorpier_server.ops.operands import DType, Input, Output, beyond_float32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import require_output_size, require_workspace

_SPLIT_N_MULTIPLE = 32
_LEAST_BYTE, _GREATEST_BYTE = -128, 255
# A library's product needs larger operands than a conversion does to reach its speed.
_PIECES_IN_A_TILE = 32
_DEEPEST_STEP = 2048
# FP32 holds every integer up to 2**24, so it sums this many products of 8-bit integers exactly, in any order.
_EXACT_STEP_SIGNED = 2**24 // 128**2
_EXACT_STEP = 2**24 // 256**2


class Matmul(DeviceOpDefinition[MatmulParams]):
    name = "matmul"
    summary = "A matrix product, with the HF32 rounding, ReLU, quantisation and split of an Ascend chip."
    inputs = (
        Input("a", NUMBERS_AND_FP8, "[..., M, K]."),
        Input("b", NUMBERS_AND_FP8, "[..., K, N]. The leading axes broadcast with a's."),
    )
    outputs = (
        Output("c", "[..., M, N], of the quant mode's type or else the sums'. With a split, the top or left half."),
        Output("second_half", "With a split, the bottom or right half.", optional=True),
    )
    layout = ParamLayout(MatmulParams)
    notes = (
        "[Ascend's numerics](ascend.md) has the rules, and what is unconfirmed. Nothing was checked on an Ascend chip.",
        "Two inputs of 8-bit integers sum exactly in INT32. Any others become FP32 and sum in FP32; a finite value "
        "beyond its range is refused. HF32 applies to all but the 8- and 16-bit floats and the 8-bit integers.",
        "With a quant mode for INT32 sums, wider integers from -128 to 255 count as 8-bit ones.",
        "A sum x becomes `float32(x) * (scale if x >= 0 else M2)`, where M2 is the scale, 0 or alpha. Scales and "
        "alphas are truncated to 10 mantissa bits.",
        "SPLIT_M needs an even M, and SPLIT_N an N that is a multiple of 32. Neither goes with quant or relu_pre.",
        "(V)REQ4, (V)QF322S4_PRE and (V)QF322HIF8_PRE get `ODLA_UNSUPPORTED_OP`.",
        "Its workspace is an FP32 copy of each input that needs converting or broadcasting, and of a split result.",
    )
    differences = ("The order of an FP32 sum is the backend's, so its last bits may differ from a chip's.",)

    def output_names(self, input_count: int, params: MatmulParams) -> list[str]:
        return [output.name for output in self.outputs[: 2 if params.dual_dst else 1]]

    def reshape(self, shapes: Sequence[Shape], params: MatmulParams) -> list[Shape]:
        shape = _product_shape(*shapes)
        require_output_size("the product", shape)
        *batch, rows, columns = shape
        params.require_columns(columns)
        if params.dual_dst is DualDst.SPLIT_M:
            if rows % 2:
                raise Cause.BAD_SHAPE.error(f"SPLIT_M needs an even number of rows, but a has {rows}")
            return [(*batch, rows // 2, columns)] * 2
        if params.dual_dst is DualDst.SPLIT_N:
            if columns % _SPLIT_N_MULTIPLE:
                raise Cause.BAD_SHAPE.error(f"SPLIT_N needs a multiple of 32 columns, but b has {columns}")
            return [(*batch, rows, columns // 2)] * 2
        return [shape]

    def dtype(self, dtypes: Sequence[DType], params: MatmulParams) -> list[DType]:
        accumulator = accumulator_type([ElementType.of(dtype) for dtype in dtypes], params)
        return [result_type(accumulator, params).dtype] * (2 if params.dual_dst else 1)

    def compute(self, inputs: Sequence[Array], params: MatmulParams) -> list[Array]:
        return matmul(Numpy(), inputs, params)

    def cpu_kernel(self) -> str:
        return "numpy's BLAS in FP32, tile by tile"


def matmul(library: Library, inputs: Sequence[Tensor], params: MatmulParams) -> list[Tensor]:
    product = _Product(library, inputs, params)
    if not params.dual_dst:
        return [product.into(library.new_output(product.shape, product.result))]
    # Halves of one product, so that a split changes no sum's order.
    *batch, rows, columns = product.shape
    if params.dual_dst is DualDst.SPLIT_M:
        rows //= 2
    else:
        columns //= 2
    first, second = (library.new_output((*batch, rows, columns), product.result) for _ in range(2))
    whole = product.into(library.xp.empty(product.shape, dtype=first.dtype, device=first.device))
    first[...], second[...] = whole[..., :rows, :columns], whole[..., -rows:, -columns:]
    return [first, second]


class _Product:
    def __init__(self, library: Library, inputs: Sequence[Tensor], params: MatmulParams) -> None:
        self._library, self._inputs, self._params = library, inputs, params
        elements = [library.element_of(tensor) for tensor in inputs]
        self._accumulator = accumulator_type(elements, params)
        self.result = result_type(self._accumulator, params)
        self.shape = _product_shape(*(tuple(tensor.shape) for tensor in inputs))
        self._batches = math.prod(self.shape[:-2])
        self._product_of_halves = library.product_of_halves(*inputs)
        self._step = _DEEPEST_STEP
        if self._accumulator is ElementType.INT32:
            self._step = _EXACT_STEP_SIGNED if set(elements) == {ElementType.INT8} else _EXACT_STEP
        if 0 not in self.shape:
            require_workspace(4 * (sum(map(self._copied, inputs)) + bool(params.dual_dst) * math.prod(self.shape)))

    def into(self, output: Tensor) -> Tensor:
        if 0 in self.shape:
            return output
        a, b = map(self._stacked, map(self._as_singles, "ab", self._inputs))
        stacked = output.reshape(self._batches, *self.shape[-2:])
        xp, piece = self._library.xp, self._library.piece
        copy_out = CopyOut(xp, stacked, self._accumulator, self._params)
        for batches, rows, columns in _tiles(stacked.shape, piece * _PIECES_IN_A_TILE):
            sums, target = self._sums(a[batches, rows], b[batches, :, columns]), stacked[batches, rows, columns]
            for part in _tiles(sums.shape, math.prod(sums.shape) if copy_out.only_copies else piece, whole_rows=True):
                start, stop = (columns.start + end for end in (part[-1].start, part[-1].stop))
                copy_out.write(sums[part], target[part], slice(start, stop))
        return output

    def _sums(self, a: Tensor, b: Tensor) -> Tensor:
        if self._product_of_halves and a.shape[2]:
            return self._product_of_halves(a, b)
        xp = self._library.xp
        dtype = xp.int32 if self._accumulator is ElementType.INT32 else xp.float32
        sums = xp.zeros((*a.shape[:2], b.shape[2]), dtype=dtype, device=a.device)
        for inner in parts(a.shape[2], self._step):
            sums += xp.asarray(a[:, :, inner] @ b[:, inner], dtype=dtype)
        return sums

    def _rounds(self, tensor: Tensor) -> bool:
        element = self._library.element_of(tensor)
        already_short = element.dtype.itemsize == 1 or element in (ElementType.FP16, ElementType.BF16)
        return self._params.hf32 is not Hf32Mode.OFF and not already_short

    def _is_ready(self, tensor: Tensor) -> bool:
        if self._product_of_halves:
            return True
        return self._library.element_of(tensor) is ElementType.FP32 and not self._rounds(tensor)

    def _copied(self, tensor: Tensor) -> int:
        """How many elements `_as_singles` and `_stacked` allocate for this input."""
        batches, matrix = math.prod(tensor.shape[:-2]), math.prod(tensor.shape[-2:])
        converted = 0 if self._is_ready(tensor) else batches
        broadcast = 0 if batches in (1, self._batches) else self._batches
        return int((converted + broadcast) * matrix)

    def _as_singles(self, name: str, tensor: Tensor) -> Tensor:
        if self._is_ready(tensor):
            return tensor
        xp, piece, params, flat = self._library.xp, self._library.piece, self._params, tensor.reshape(-1)
        singles = xp.empty(flat.shape, dtype=xp.float32, device=flat.device)
        stands_for_bytes = self._accumulator is ElementType.INT32 and tensor.itemsize > 1
        for span in parts(len(flat), piece):
            given, part = flat[span], singles[span]
            part[:] = given
            if given.dtype == xp.float64 and (xp.isinf(part) & xp.isfinite(given)).any():
                raise beyond_float32(f"input {name}")
            if stands_for_bytes and ((part < _LEAST_BYTE) | (part > _GREATEST_BYTE)).any():
                raise Cause.BAD_REQUEST.error(
                    f"{params.quant} multiplies 8-bit integers, but input {name} holds one that is not from "
                    f"{_LEAST_BYTE} to {_GREATEST_BYTE}"
                )
            if self._rounds(tensor):
                part[:] = to_hf32(xp, part, params.hf32, params.hf32_bits)
        return singles.reshape(tensor.shape)

    def _stacked(self, tensor: Tensor) -> Tensor:
        """With one leading axis, which is the result's."""
        matrix = tensor.shape[-2:]
        return self._library.xp.broadcast_to(tensor, (*self.shape[:-2], *matrix)).reshape(self._batches, *matrix)


def _product_shape(a: Shape, b: Shape) -> Shape:
    if len(a) < 2 or len(b) < 2 or a[-1] != b[-2]:
        raise Cause.BAD_SHAPE.error(f"a and b must be [..., M, K] and [..., K, N], but {list(a)} and {list(b)} came")
    try:
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    except ValueError:
        raise Cause.BAD_SHAPE.error(f"the leading axes of a {list(a)} and b {list(b)} do not broadcast") from None


def _tiles(shape: Shape, elements: int, whole_rows: bool = False) -> Iterator[Tile]:
    """Blocks with at most this many elements, as square or as wide as the shape allows."""
    batches, rows, columns = shape
    width = min(columns, elements if whole_rows else max(math.isqrt(elements), elements // rows))
    height = min(rows, elements // width)
    for stack in parts(batches, elements // (height * width)):
        for band in parts(rows, height):
            for strip in parts(columns, width):
                yield stack, band, strip
