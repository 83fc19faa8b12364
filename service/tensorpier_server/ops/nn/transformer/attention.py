"""Causal attention, and its softmax alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import store, widened_tile
from tensorpier_server.ops.nn.maths.products import product, product_nanoseconds, uses_blas_threads
from tensorpier_server.ops.nn.maths.softmax import SOFTMAX_NANOSECONDS, softmax
from tensorpier_server.ops.nn.maths.tiles import Tile, even_part, parts, spread_tiles
from tensorpier_server.ops.nn.transformer.operands import FLOATS, ROUNDING_NOTE, common_type, require_batched
from tensorpier_server.ops.operands import FP32, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import NoParams, ParamLayout
from tensorpier_server.ops.run_context import current, new_output, require_workspace

# For one block: its positions, its scores, and the elements of a cache that it widens at a time.
_BLOCK_QUERIES = 128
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
        softmax(x, y, causal_rows=x.shape[-2])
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
        "On an NVIDIA GPU, FP16 and BF16 softmax weights are also rounded to that type, for the tensor cores.",
        "Query head h reads cache head `h // (Hq/Hkv)`. Rows of a cache from pos+S on are never read.",
        "The caches change in place if they are resident. A plain array serves as well, but the write to it is lost.",
        "A call that is stopped, or that lacks workspace, may already have written k and v.",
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
        return "BLAS on blocks of queries; fused loops for a few queries"

    def compute(self, inputs: Sequence[Array], params: AttentionParams) -> list[Array]:
        q, k, v, k_cache, v_cache = inputs
        y = new_output(self.exact_shapes(inputs, params)[0], *self.dtype([q.dtype], params))
        k_cache[:, params.pos : params.pos + k.shape[1]] = k
        v_cache[:, params.pos : params.pos + v.shape[1]] = v
        if y.size:
            _attend_in_blocks(q, k_cache, v_cache, params.pos, y)
        return [y]


def _attend_in_blocks(q: Array, k_cache: Array, v_cache: Array, pos: int, y: Array) -> None:
    heads, count, width = q.shape
    group, length = heads // len(k_cache), pos + count
    queries = even_part(count, min(_BLOCK_QUERIES, _BLOCK_SCORES // (length * group)))
    rows = group * queries
    cache_heads = even_part(len(k_cache), _BLOCK_CACHE // (length * max(width, rows)))

    in_turn = uses_blas_threads(rows, width, length)
    at_once = 1 if in_turn else min(current.get().threads, len(k_cache) * count)
    require_workspace(at_once * cache_heads * rows * 3 * (length + width) * FP32.itemsize)
    each = cache_heads * (2 * product_nanoseconds(rows, width, length) + rows * length * SOFTMAX_NANOSECONDS)
    attend = partial(_attend, q, k_cache, v_cache, pos, y)
    spread_tiles((len(k_cache), count), (cache_heads, queries), each, attend, in_turn)


def _attend(q: Array, k_cache: Array, v_cache: Array, pos: int, y: Array, tile: Tile) -> None:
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
    softmax(scores, weights, count, width**-0.5)

    mixed = np.zeros(queries.shape, FP32)
    for span in spans:
        mixed += product(weights[:, :, span], v_cache, (cache_heads, span, whole), transposed=False)
    store(mixed.reshape(-1, count, width), y[rows, heads].swapaxes(0, 1))
