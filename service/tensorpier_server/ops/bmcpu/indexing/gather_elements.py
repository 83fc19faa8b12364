"""The gather that has an index of its own for every element of its output."""

import math
from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import INDEX_RULE, UNCHECKED_INDICES, IndexingOp, with_size
from tensorpier_server.ops.bmcpu.indexing.gather import GatherParams
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions, refuse_indices
from tensorpier_server.ops.bmcpu.indexing.prefetching import line_length, prefetch_span
from tensorpier_server.ops.bmcpu.indexing.slices import WORDS
from tensorpier_server.ops.checks import require_int32_positions, resolve_axis
from tensorpier_server.ops.kernels.arguments import Elements1, Elements2, Ints1, Out
from tensorpier_server.ops.kernels.kernel import kernel_for
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FIXED_WIDTH, INT32, INTEGERS, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_STREAMED_LINES = 2048


class GatherPt(IndexingOp[GatherParams]):
    name = "gather_pt"
    number = 29
    summary = "Picks one element along an axis for each index, as torch.gather and ONNX GatherElements do."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input(
            "indices", INTEGERS, "Positions along the axis. It has the rank of data, and is no larger on other axes."
        ),
    )
    outputs = (Output("output", "The datatype of data, in the shape of indices."),)
    layout = ParamLayout(GatherParams, struct_size=4)
    notes = (INDEX_RULE, "Nothing is broadcast: where indices is smaller than data, the rest of data is not read.")
    differences = (
        UNCHECKED_INDICES,
        "We take a negative axis, for which the vendor's library writes no output.",
        "We take ranks above 4, on which the vendor's library aborts.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: GatherParams) -> list[Shape]:
        data, indices = shapes
        axis = resolve_axis("data", data, params.axis)
        if len(indices) != len(data) or any(
            size > most for size, most in zip(with_size(indices, axis, 0), data, strict=True)
        ):
            raise Cause.BAD_SHAPE.error(
                f"input indices must have the rank of data, and be no larger than it except on axis {axis}, "
                f"but their shapes are {list(indices)} and {list(data)}"
            )
        return [indices]

    def compute(self, inputs: Sequence[Array], params: GatherParams) -> list[Array]:
        data, indices = inputs
        output = new_output(indices.shape, data.dtype)
        if output.size:
            _gather_elements(data, indices, params.axis % data.ndim, output)
        return [output]


def _gather_elements(data: Array, indices: Array, axis: int, output: Array) -> None:
    size, count = data.shape[axis], indices.shape[axis]
    require_int32_positions("data", size)
    outer, inner = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis + 1 :])
    word = WORDS[data.itemsize]
    read = np.ascontiguousarray(data[tuple(map(slice, with_size(indices.shape, axis, size)))])
    blocks = read.reshape(outer, size * inner).view(word)
    target, indices = output.reshape(-1).view(word), indices.reshape(-1)
    if indices.dtype != INT32:
        indices = axis_positions("indices", indices, size)

    def task(first: int, last: int) -> None:
        if not _pick(blocks, indices[first:last], count, inner, first, target[first:last]):
            refuse_indices("the values of input indices", indices[first:last], range(-size, size))

    spread(len(target), 1, task)


@kernel_for(*WORDS.values())
def _pick(blocks: Elements2, indices: Ints1, count: int, inner: int, first: int, output: Out[Elements1]) -> bool:
    """Each block is [size, inner], and has [count, inner] indices. Returns whether every index was valid.

    The indices and the output are parts of the whole ones, from element `first` on.
    """
    line, size = line_length(blocks), np.uint64(blocks.shape[1] // inner)
    # Streaming the next block in pays if most of its lines will be read, and it fits in the cache beside this one.
    streams = blocks.shape[1] <= min(count * inner, _MOST_STREAMED_LINES) * line
    number, skipped = divmod(first, count * inner)
    column, done = skipped % inner, 0
    while done < len(output):
        block, run, target = blocks[number], indices[done : done + count * inner - skipped], output[done:]
        if streams:
            prefetch_span(blocks, (number + 1) * len(block), len(block), line)
        for i in range(len(run)):
            position = np.uint64(run[i])
            # Unsigned, a negative index is huge, and adding the size wraps it around.
            if position >= size:
                position += size
                if position >= size:
                    return False
            if inner == 1:
                target[i] = block[position]
            else:
                target[i] = block[position * np.uint64(inner) + np.uint64(column)]
                column = column + 1 if column + 1 < inner else 0
        number, skipped, done = number + 1, 0, done + len(run)
    return True
