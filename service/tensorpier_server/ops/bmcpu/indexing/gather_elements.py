"""The gather that has an index of its own for every element of its output."""

import math
from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import INDEX_RULE, UNCHECKED_INDICES, IndexingOp, with_size
from tensorpier_server.ops.bmcpu.indexing.gather import GatherParams
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions, refuse_indices
from tensorpier_server.ops.bmcpu.indexing.slices import WORDS, prefetch_block
from tensorpier_server.ops.checks import require_int32_positions, resolve_axis
from tensorpier_server.ops.kernels.arguments import Elements1, Elements2, Ints1, Out
from tensorpier_server.ops.kernels.kernel import kernel_for, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FIXED_WIDTH, INT32, INTEGERS, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_WORDS = WORDS | {16: np.complex128}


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
    word = _WORDS[data.itemsize]
    read = np.ascontiguousarray(data[tuple(map(slice, with_size(indices.shape, axis, size)))])
    blocks = read.reshape(outer, size * inner).view(word)
    target, indices = output.reshape(-1).view(word), indices.reshape(-1)
    if indices.dtype != INT32:
        indices = axis_positions("indices", indices, size)

    def task(first: int, last: int) -> None:
        if not _pick(blocks, indices[first:last], count, inner, first, target[first:last]):
            refuse_indices("the values of input indices", indices[first:last], range(-size, size))

    spread(len(target), 1, task)


@kernel_for(*_WORDS.values())
def _pick(blocks: Elements2, indices: Ints1, count: int, inner: int, first: int, output: Out[Elements1]) -> bool:
    """Each block is [size, inner], and has [count, inner] indices. Returns whether every index was valid.

    The indices and the output are parts of the whole ones, from element `first` on.
    """
    size = blocks.shape[1] // inner
    done = 0
    while done < len(output):
        number, skipped = divmod(first + done, count * inner)
        block, column = blocks[number], skipped % inner
        run, target = indices[done : done + count * inner - skipped], output[done:]
        prefetch_block(blocks, (number + 1) * len(block), len(block), len(run))
        if inner == 1:
            for i in range(len(run)):
                position = _wrapped(run[i], size)
                if position >= np.uint64(size):
                    return False
                target[i] = block[position]
        else:
            for i in range(len(run)):
                position = _wrapped(run[i], size)
                if position >= np.uint64(size):
                    return False
                target[i] = block[position * np.uint64(inner) + np.uint64(column)]
                column = column + 1 if column + 1 < inner else 0
        done += len(run)
    return True


@routine
def _wrapped(index: int, size: int) -> np.uint64:
    """An index below -size comes out huge."""
    return np.uint64(index + size if index < 0 else index)
