"""Ops that look rows up in a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import IndexingOp
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions
from tensorpier_server.ops.bmcpu.indexing.prefetching import LOOKAHEAD, line_length, prefetch_row
from tensorpier_server.ops.bmcpu.indexing.slices import NANOSECONDS_PER_BYTE, take
from tensorpier_server.ops.checks import checked_indices, require_shape
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats2, Longs1, Out
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import LANES, kernel, routine, vector_routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FIXED_WIDTH, FP32, INTEGERS, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Int32, Int64
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, stop_flag

if TYPE_CHECKING:
    from tensorpier_server.ops.kernels.vector_code import Code, Integer, View

_BAG_LOOKAHEAD = 3 * LOOKAHEAD  # as a row is only read, its turn is shorter than in a copy
_ROWS_AT_ONCE, _VECTORS_AT_ONCE = 1024, 4


@dataclass(frozen=True, kw_only=True)
class EmbeddingParams:
    padding_idx: Annotated[int | None, Int64("From -V to V - 1. It is checked, and changes nothing.")] = None


class Embedding(IndexingOp[EmbeddingParams]):
    name = "embedding"
    number = 24
    summary = "Looks up rows of a table, as torch.nn.functional.embedding does."
    inputs = (
        Input("indices", INTEGERS, "Row numbers from 0 to V - 1, of rank 0 to 7."),
        Input("weight", FIXED_WIDTH, "The table, [V, D]."),
    )
    outputs = (Output("output", "The datatype of weight, in the shape indices.shape + [D]."),)
    layout = ParamLayout(EmbeddingParams, struct_size=8)
    notes = (
        "As in PyTorch, the row at padding_idx is returned as it is stored.",
        "The struct holds only a pointer, which is never read. Give padding_idx by name.",
    )
    differences = ("We refuse an index out of range; the vendor's library can follow it out of the table.",)

    def output_shapes(self, shapes: Sequence[Shape], params: EmbeddingParams) -> list[Shape]:
        indices, weight = shapes
        require_shape("weight", weight, "V", "D")
        rows, width = weight
        if params.padding_idx is not None and not -rows <= params.padding_idx < rows:
            raise Cause.BAD_REQUEST.error(
                f"param padding_idx must be from {-rows} to {rows - 1}, but {params.padding_idx} came"
            )
        return [(*indices, width)]

    def dtype(self, dtypes: Sequence[DType], params: EmbeddingParams) -> list[DType]:
        return [dtypes[1]]

    def compute(self, inputs: Sequence[Array], params: EmbeddingParams) -> list[Array]:
        indices, weight = inputs
        positions = axis_positions("indices", indices, len(weight), wraps=False)
        return [take(weight, 0, 1, positions, new_output((*indices.shape, weight.shape[1]), weight.dtype))]


class BagMode(IntEnum):
    SUM = ADD = 0
    MEAN = AVERAGE = AVG = 1
    MAX = MAXIMUM = 2


@dataclass(frozen=True, kw_only=True)
class EmbeddingBagParams:
    num_embeddings: Annotated[
        int | None, Int32("How many rows of weight are in use; by default, V.", offset=0, minimum=0)
    ] = None
    embedding_dim: Annotated[int | None, Int32("If given, it must be D.", offset=4)] = None
    mode: Annotated[BagMode, Choice("How a bag's rows are reduced.", offset=8, among=BagMode)] = BagMode.MEAN


class EmbeddingBag(IndexingOp[EmbeddingBagParams]):
    name = "embedding_bag"
    number = 45
    summary = "The sum, mean or maximum of bags of a table's rows, as torch.nn.functional.embedding_bag gives it."
    inputs = (
        Input("weight", REALS, "The table, [V, D]."),
        Input("indices", INTEGERS, "[N] row numbers, none of them negative."),
        Input("offsets", INTEGERS, "[B]: where each bag starts in indices, in order. The last bag runs to N."),
    )
    outputs = (Output("output", "FP32 [B, D]."),)
    layout = ParamLayout(EmbeddingBagParams, struct_size=12)
    notes = (
        "An index of num_embeddings or more, which PyTorch refuses, is a row of zeros. It counts in a mean or maximum.",
        "Indices before the first offset belong to no bag.",
        "A maximum is NaN if any of its values is.",
    )
    differences = (
        "An empty bag gives zeros; the vendor's library leaves its row unwritten.",
        "We refuse a negative index; the vendor's library follows it out of the table.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: EmbeddingBagParams) -> list[Shape]:
        weight, indices, offsets = shapes
        require_shape("weight", weight, "V", "D")
        require_shape("indices", indices, "N")
        require_shape("offsets", offsets, "B")
        rows, width = weight
        if params.embedding_dim not in (None, width):
            raise Cause.BAD_REQUEST.error(
                f"param embedding_dim must be {width}, the width of input weight, but {params.embedding_dim} came"
            )
        if (params.num_embeddings or 0) > rows:
            raise Cause.BAD_REQUEST.error(
                f"param num_embeddings must be at most {rows}, the length of input weight, "
                f"but {params.num_embeddings} came"
            )
        return [(*offsets, width)]

    def dtype(self, dtypes: Sequence[DType], params: EmbeddingBagParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: EmbeddingBagParams) -> list[Array]:
        weight, indices, offsets = inputs
        entries = checked_indices("the values of input indices", indices, range(np.iinfo(indices.dtype).max + 1))
        bounds = _bag_bounds(offsets, len(entries))
        output = new_output((len(offsets), weight.shape[1]))
        if output.size:
            table, mode, flag = weight[: params.num_embeddings], params.mode.value, stop_flag()
            zeros = np.zeros(weight.shape[1], FP32)
            # Unsigned, since the largest UINT64 indices have become negative.
            np.minimum(unsigned := entries.view(np.uint64), len(table), out=unsigned)
            spread(
                len(output),
                (1 + len(entries) / len(output)) * (3 + zeros.nbytes * NANOSECONDS_PER_BYTE),
                lambda first, last: _reduce_bags(table, zeros, entries, bounds[first:], mode, flag, output[first:last]),
            )
        return [output]


def _bag_bounds(offsets: Array, entry_count: int) -> Array:
    bounds = np.append(checked_indices("the values of input offsets", offsets, range(entry_count + 1)), entry_count)
    if (falls := bounds[1:] < bounds[:-1]).any():
        bag = falls.argmax()
        raise Cause.BAD_REQUEST.error(f"input offsets must not decrease, but {bounds[bag + 1]} follows {bounds[bag]}")
    return bounds


@kernel
def _reduce_bags(
    table: Floats2, zeros: Floats1, entries: Longs1, bounds: Longs1, mode: int, flag: Bytes1, output: Out[Floats2]
) -> None:
    """An entry that is the table's length stands for a row of zeros."""
    rows, width = table.shape
    for bag in range(len(output)):
        start, end, reduced = bounds[bag], bounds[bag + 1], output[bag]
        for column in range(width):
            reduced[column] = -np.inf if mode == BagMode.MAX and start < end else 0
        for first in range(start, end, _ROWS_AT_ONCE):
            if stopped(flag):
                return
            count = min(end - first, _ROWS_AT_ONCE)
            if mode == BagMode.MAX:
                _keep_greatest(table, zeros, entries[first:], count, reduced)
                continue
            column = 0
            while column < width:
                columns = min(width - column, _VECTORS_AT_ONCE * LANES)
                columns = columns if columns == _VECTORS_AT_ONCE * LANES else min(columns, LANES)
                views = (table, column, width), (entries, first, 1), (reduced, column, 1)
                _add_rows(rows, columns, count, len(entries) - 1 - first, *views)
                column += columns
        if mode == BagMode.MEAN and start < end:
            for column in range(width):
                reduced[column] /= np.float32(end - start)


@vector_routine
def _add_rows(
    code: "Code",
    rows: "Integer",
    columns: "Integer",
    count: "Integer",
    last_entry: "Integer",
    table: "View",
    entries: "View",
    sums: "View",
) -> None:
    """Adds `count` rows in order, with the sums in registers. It takes `_VECTORS_AT_ONCE` vectors, or at most one."""
    for whole_vectors in (columns // LANES).cases((0, 1, _VECTORS_AT_ONCE)):
        lanes = None if whole_vectors else columns
        totals = {vector * LANES: code.variable() for vector in range(whole_vectors or 1)}
        for column, total in totals.items():
            total.set(sums.load(0, column, lanes))
        for entry in code.loop(count):
            row, ahead = entries.integer(entry), entries.integer((entry + _BAG_LOOKAHEAD).at_most(last_entry))
            for column in totals:
                table.prefetch(ahead, column, level=1)
            table.prefetch(ahead, columns - 1, level=1)  # a row need not start a cache line
            for _ in (rows - row).at_most(1).cases((True,)):
                for column, total in totals.items():
                    total.set(total.get() + table.load(row, column, lanes))
        for column, total in totals.items():
            sums.store(0, column, total.get(), lanes)


@routine
def _keep_greatest(table: Array, zeros: Array, entries: Array, count: int, greatest: Array) -> None:
    """Rows tend to be short, so four share the cost of starting a loop. A row that comes again changes no maximum."""
    line = line_length(table)
    for i in range(0, count, 4):
        for ahead in range(i + _BAG_LOOKAHEAD, min(i + _BAG_LOOKAHEAD + min(count - i, 4), len(entries))):
            prefetch_row(table, entries[np.uint64(ahead)], line)
        a, b, c, d = _four_rows(table, zeros, entries[i:count])
        for at in range(len(greatest)):
            greatest[at] = _greater(_greater(_greater(_greater(greatest[at], a[at]), b[at]), c[at]), d[at])


@routine
def _four_rows(table: Array, zeros: Array, entries: Array) -> tuple[Array, ...]:
    a, rows = np.uint64(entries[0]), np.uint64(len(table))
    b = np.uint64(entries[1]) if len(entries) > 1 else a
    c = np.uint64(entries[2]) if len(entries) > 2 else a
    d = np.uint64(entries[3]) if len(entries) > 3 else a
    return (
        table[a] if a < rows else zeros,
        table[b] if b < rows else zeros,
        table[c] if c < rows else zeros,
        table[d] if d < rows else zeros,
    )


@routine
def _greater(kept: np.float32, value: np.float32) -> np.float32:
    return value if (value > kept) | (value != value) else kept
