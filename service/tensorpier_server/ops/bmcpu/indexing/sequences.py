"""Ops that reverse or repeat the steps of a sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import IndexingOp, require_rank, with_size
from tensorpier_server.ops.bmcpu.indexing.slices import take
from tensorpier_server.ops.checks import checked_indices, require_shape, resolve_axis
from tensorpier_server.ops.operands import FIXED_WIDTH, INTEGERS, Input, Output
from tensorpier_server.ops.param_types import INT32_MAX, Int32, Int64
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, require_output_size


@dataclass(frozen=True, kw_only=True)
class ReverseSequenceParams:
    seq_dim: Annotated[int, Int32("The axis to reverse along; a negative one counts from the end.", offset=0)]
    batch_dim: Annotated[int, Int32("Another axis, which numbers the sequences.", offset=4)] = 0


class ReverseSequence(IndexingOp[ReverseSequenceParams]):
    name = "reverse_sequence"
    number = 53
    summary = "Reverses the first steps of each sequence, as tf.reverse_sequence and ONNX ReverseSequence do."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 2 to 8."),
        Input("lengths", INTEGERS, "[batch]: how many steps of each sequence to reverse, from none to all."),
    )
    outputs = (Output("output", "The datatype and shape of data. Steps past a length stay in place."),)
    layout = ParamLayout(ReverseSequenceParams, struct_size=8)
    differences = ("We take a negative axis, for which the vendor's library reads out of bounds.",)

    def output_shapes(self, shapes: Sequence[Shape], params: ReverseSequenceParams) -> list[Shape]:
        data, lengths = shapes
        require_rank("input data", data, 2)
        batch_axis = resolve_axis("data", data, params.batch_dim, "batch_dim")
        if resolve_axis("data", data, params.seq_dim, "seq_dim") == batch_axis:
            raise Cause.BAD_REQUEST.error(f"params seq_dim and batch_dim must differ, but both name axis {batch_axis}")
        require_shape("lengths", lengths, data[batch_axis])
        return [data]

    def compute(self, inputs: Sequence[Array], params: ReverseSequenceParams) -> list[Array]:
        data = inputs[0]
        step_axis, batch_axis = params.seq_dim % data.ndim, params.batch_dim % data.ndim
        lengths = checked_indices("the values of input lengths", inputs[1], range(data.shape[step_axis] + 1))
        output = new_output(data.shape, data.dtype)
        if output.size:
            start, end = min(step_axis, batch_axis), max(step_axis, batch_axis) + 1
            positions = _reversed_positions(data.shape[start:end], step_axis - start, batch_axis - start, lengths)
            take(data, start, end, positions, output)
        return [output]


def _reversed_positions(sizes: Shape, step_axis: int, batch_axis: int, lengths: Array) -> Array:
    ones = (1,) * len(sizes)
    steps = np.arange(sizes[step_axis], dtype=np.int32).reshape(with_size(ones, step_axis, -1))
    mirrored = (lengths - 1).astype(np.int32).reshape(with_size(ones, batch_axis, -1)) - steps
    shifts = (mirrored - steps) * (mirrored >= 0)
    shifts *= math.prod(sizes[step_axis + 1 :])
    positions = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    positions += shifts
    return positions


@dataclass(frozen=True, kw_only=True)
class RepeatInterleaveParams:
    dim: Annotated[int, Int32("The axis to repeat along; a negative one counts from the end.", offset=0)] = 0
    output_size: Annotated[int | None, Int64("The sum of the counts, if known. Only reshape needs it.", minimum=0)] = (
        None
    )


class RepeatInterleave(IndexingOp[RepeatInterleaveParams]):
    name = "repeat_interleave"
    number = 57
    summary = "Repeats each slice along an axis by its own count, as torch.repeat_interleave does."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input("repeats", INTEGERS, "A count of 0 or more for each slice, or one count for all."),
    )
    outputs = (Output("output", "The datatype and shape of data, with the sum of the counts on the axis."),)
    layout = ParamLayout(RepeatInterleaveParams, struct_size=4)
    notes = ("Without output_size, reshape is refused. An output_size other than the sum of the counts is refused.",)
    differences = (
        "We take a negative dim and one count for all; the vendor's library reads out of bounds for both.",
        "Our reshape works when given output_size; that of the vendor's library always fails.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: RepeatInterleaveParams) -> list[Shape]:
        axis = _repeated_axis(shapes, params)
        if params.output_size is None:
            raise Cause.BAD_REQUEST.error("reshape needs param output_size, since shapes alone do not bound the output")
        shape = with_size(shapes[0], axis, params.output_size)
        require_output_size("the output", shape)
        return [shape]

    def exact_shapes(self, inputs: Sequence[Array], params: RepeatInterleaveParams) -> list[Shape] | None:
        if params.output_size is not None:
            return super().exact_shapes(inputs, params)
        _repeated_axis([array.shape for array in inputs], params)
        return None

    def compute(self, inputs: Sequence[Array], params: RepeatInterleaveParams) -> list[Array]:
        data, axis = inputs[0], params.dim % inputs[0].ndim
        counts = checked_indices("the values of input repeats", inputs[1], range(INT32_MAX + 1))
        total = counts.item() * data.shape[axis] if counts.size == 1 else int(counts.sum())
        if params.output_size not in (None, total):
            raise Cause.BAD_REQUEST.error(
                f"param output_size must be {total}, the sum of the counts, but {params.output_size} came"
            )
        output = new_output(with_size(data.shape, axis, total), data.dtype)
        if output.size:
            take(data, axis, axis + 1, np.arange(data.shape[axis], dtype=np.int32).repeat(counts), output)
        return [output]


def _repeated_axis(shapes: Sequence[Shape], params: RepeatInterleaveParams) -> int:
    data, repeats = shapes
    require_rank("input data", data, 1)
    axis = resolve_axis("data", data, params.dim, "dim")
    if repeats not in ((), (1,)):
        require_shape("repeats", repeats, data[axis])
    return axis
