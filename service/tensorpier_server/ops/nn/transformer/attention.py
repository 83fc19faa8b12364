"""Causal attention, and its softmax alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import by_rows, store, widened_tile
from tensorpier_server.ops.nn.maths.products import product, product_nanoseconds
from tensorpier_server.ops.nn.maths.softmax import SOFTMAX_NANOSECONDS, write_softmax
from tensorpier_server.ops.nn.maths.tiles import Tile, even_part, parts, spread_tiles
from tensorpier_server.ops.nn.transformer.operands import FLOATS, ROUNDING_NOTE, common_type, require_batched
from tensorpier_server.ops.operands import FP32, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import NoParams, ParamLayout
from tensorpier_server.ops.run_context import current, new_output, require_workspace

# For one thread's block: its rows, its scores, and the elements of a cache that it widens at a time.
_BLOCK_ROWS = 128
_BLOCK_SCORES = 1 << 21
_BLOCK_CACHE = 1 << 18


class CausalSoftmax(DeviceOpDefinition[NoParams]):
    name = "causal_softmax"
    summary = "A softmax in which each row of attention scores sees only its own position and earlier ones."
    inputs = (Input("x", FLOATS, "[S, T] or [B, S, T], with T at least S."),)
    outputs = (Output("y", "As x. Row i is a softmax over columns 0 to T-S+i, and 0 after them."),)
    layout = ParamLayout(NoParams)
    notes = (ROUNDING_NOTE, "The hidden columns may hold anything, NaN included.")

    def reshape(self, shapes: Sequence[Shape], params: NoParams) -> list[Shape]:
        (x,) = shapes
        require_batched("x", x, "S", "T")
        if x[-1] < x[-2]:
            raise Cause.BAD_SHAPE.error(f"input x must have at least as many columns as rows, but {list(x)} came")
        return [x]

    def dtype(self, dtypes: Sequence[DType], params: NoParams) -> list[DType]:
        return [common_type(self.inputs, dtypes)]

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: NoParams) -> list[Array]:
        (x,) = inputs
        y = new_output(x.shape, *self.dtype([x.dtype], params))

        def normalise(first_row: int, scores: Array, weights: Array) -> None:
            write_softmax(scores, first_row, x.shape[-2], np.float32(1), weights)

        by_rows(normalise, x.shape[-1], SOFTMAX_NANOSECONDS, [x], [y])
        return [y]


@dataclass(frozen=True, kw_only=True)
class AttentionParams:
    pos: Annotated[int, Int32("How many positions the caches already hold.", minimum=0, alias="position")] = 0


class Attention(DeviceOpDefinition[AttentionParams]):
    name = "attention"
    summary = "Writes new keys and values into their caches, and attends causally over all that those then hold."
    inputs = (
        Input("q", FLOATS, "Queries, [Hq, S, D]."),
        Input("k", FLOATS, "Keys, [Hkv, S, D]. Hq is a multiple of Hkv."),
        Input("v", FLOATS, "Values, [Hkv, S, D]."),
        Input("k_cache", FLOATS, "[Hkv, at least pos+S, D]. It gets k in rows pos to pos+S-1.", modified=True),
        Input("v_cache", FLOATS, "[Hkv, at least pos+S, D]. It gets v in the same rows.", modified=True),
    )
    outputs = (Output("y", "[S, Hq, D]: `causal_softmax(q @ K^T / sqrt(D)) @ V`."),)
    layout = ParamLayout(AttentionParams)
    notes = (
        ROUNDING_NOTE,
        "Query head h reads cache head `h // (Hq/Hkv)`. Rows of a cache from pos+S on are never read.",
        "The caches change in place if they are resident. A plain array serves as well, but the write to it is lost.",
        "Queries are taken in blocks, so the workspace grows with pos+S and not with its square.",
        "As in InfiniCore, a wrong rank is BAD_TENSOR_SHAPE, but sizes that do not fit together are BAD_PARAM.",
    )

    def reshape(self, shapes: Sequence[Shape], params: AttentionParams) -> list[Shape]:
        for declared, shape in zip(self.inputs, shapes, strict=True):
            require_shape(declared.name, shape, "heads", "positions", "D")
        (heads, count, width), cache_heads = shapes[0], shapes[1][0]
        if not cache_heads or heads % cache_heads:
            raise Cause.BAD_REQUEST.error(f"the {heads} heads of input q must be a multiple of the {cache_heads} of k")
        for declared, shape in zip(self.inputs[1:], shapes[1:], strict=True):
            fits = shape[1] >= params.pos + count if declared.modified else shape[1] == count
            if not fits or (shape[0], shape[2]) != (cache_heads, width):
                length = f"at least pos + S = {params.pos + count}" if declared.modified else count
                raise Cause.BAD_REQUEST.error(
                    f"input {declared.name} must have shape [{cache_heads}, {length}, {width}], but {list(shape)} came"
                )
        return [(count, heads, width)]

    def dtype(self, dtypes: Sequence[DType], params: AttentionParams) -> list[DType]:
        return [common_type(self.inputs, dtypes)]

    def cpu_kernel(self) -> str:
        return "BLAS on blocks of queries; fused loops for a few queries on 16-bit caches"

    def compute(self, inputs: Sequence[Array], params: AttentionParams) -> list[Array]:
        q, k, v, k_cache, v_cache = inputs
        y = new_output(*self.exact_shapes(inputs, params), *self.dtype([q.dtype], params))
        (heads, count, width), length = q.shape, params.pos + q.shape[1]
        group = heads // len(k)
        if y.size:
            rows = even_part(count, min(_BLOCK_ROWS, _BLOCK_SCORES // length) // group)
            sides = (even_part(len(k), _BLOCK_CACHE // (length * max(width, group * rows))), rows)
            threads = min(current.get().threads, len(k) * count)
            require_workspace(threads * math.prod(sides) * group * 3 * (length + width) * FP32.itemsize)
        k_cache[:, params.pos : length] = k
        v_cache[:, params.pos : length] = v
        if y.size:
            each = 2 * product_nanoseconds(group * rows, width, length) + group * rows * length * SOFTMAX_NANOSECONDS
            spread_tiles(
                (len(k), count), sides, sides[0] * each, lambda tile: _attend(q, k_cache, v_cache, params.pos, tile, y)
            )
        return [y]


def _attend(q: Array, k_cache: Array, v_cache: Array, pos: int, tile: Tile, y: Array) -> None:
    """For some cache heads and some queries. The query heads that share a cache head are rows of one product."""
    cache_heads, rows = tile
    group, width, length = len(q) // len(k_cache), q.shape[2], pos + rows.stop
    heads, whole = slice(cache_heads.start * group, cache_heads.stop * group), slice(0, width)
    count = rows.stop - rows.start
    queries = widened_tile(q, (heads, rows, whole)).reshape(-1, group * count, width)
    spans = list(parts(length, even_part(length, _BLOCK_CACHE // width)))

    pieces = [product(queries, k_cache, (cache_heads, span, whole), transposed=True) for span in spans]
    scores = np.concatenate(pieces, axis=2) if len(pieces) > 1 else pieces[0]
    weights = np.empty_like(scores)
    write_softmax(scores.reshape(-1, length), 0, count, np.float32(width**-0.5), weights.reshape(-1, length))

    mixed = np.zeros(queries.shape, FP32)
    for span in spans:
        mixed += product(weights[:, :, span], v_cache, (cache_heads, span, whole), transposed=False)
    store(mixed.reshape(-1, count, width), y[rows, heads].swapaxes(0, 1))
