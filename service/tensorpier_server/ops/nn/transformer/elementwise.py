"""Rotary position embeddings, and the gated activation."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.scalars import sigmoid
from tensorpier_server.ops.checks import checked_indices, require_shape
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Floats3, Out
from tensorpier_server.ops.kernels.kernel import kernel, summing_kernel
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import by_rows, widened
from tensorpier_server.ops.nn.transformer.operands import FLOATS, ROUNDING_NOTE, common_type, require_batched
from tensorpier_server.ops.operands import INTEGERS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice
from tensorpier_server.ops.params import NoParams, ParamLayout
from tensorpier_server.ops.run_context import new_output


class RopeAlgo(IntEnum):
    GPT_J = 0
    GPT_NEOX = 1
    GPTJ = INFINIOP_ROPE_ALGO_GPT_J = GPT_J
    GPTNEOX = NEOX = INFINIOP_ROPE_ALGO_GPT_NEOX = GPT_NEOX


@dataclass(frozen=True, kw_only=True)
class RopeParams:
    algo: Annotated[
        RopeAlgo,
        Choice(
            "Pair i is elements (2i, 2i+1) for gpt_j, and (i, i+D/2) for gpt_neox.",
            among=RopeAlgo,
            alias=("algorithm", "mode", "style"),
        ),
    ] = RopeAlgo.GPT_J


def checked_positions(positions: Array, table_rows: int) -> Array:
    return checked_indices("the entries of input positions", positions, range(table_rows))


class Rope(DeviceOpDefinition[RopeParams]):
    name = "rope"
    summary = "Rotates pairs of elements by their position's angles: `(a, b)` becomes `(a*cos - b*sin, a*sin + b*cos)`."
    inputs = (
        Input("x", FLOATS, "[S, H, D] or [B, S, H, D], with D even."),
        Input("positions", INTEGERS, "[S], or [B, S] if x has a batch: each token's row in the tables."),
        Input("sin", FLOATS, "[P, D/2]. It need not have x's type."),
        Input("cos", FLOATS, "[P, D/2]."),
    )
    outputs = (Output("y", "As x."),)
    layout = ParamLayout(RopeParams)
    notes = (ROUNDING_NOTE, "A position outside the tables is refused.")

    def reshape(self, shapes: Sequence[Shape], params: RopeParams) -> list[Shape]:
        x, positions, sin, cos = shapes
        require_batched("x", x, "S", "H", "D")
        if x[-1] % 2:
            raise Cause.BAD_SHAPE.error(f"the last dimension of input x must be even, but {list(x)} came")
        require_shape("positions", positions, *(x[-3:-2] if len(positions) < 2 else x[:-2]))
        require_shape("sin", sin, "P", x[-1] // 2)
        require_shape("cos", cos, *sin)
        return [x]

    def dtype(self, dtypes: Sequence[DType], params: RopeParams) -> list[DType]:
        return [common_type(self.inputs, dtypes[:1])]

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: RopeParams) -> list[Array]:
        x, positions, sin, cos = inputs
        table_rows = checked_positions(positions, len(sin)).reshape(-1)
        y = new_output(x.shape, *self.dtype([x.dtype], params))
        heads, width = x.shape[-2:]

        def rotate(first: int, tokens: Array, out: Array) -> None:
            rows = table_rows[np.arange(first, first + len(tokens)) % len(table_rows)]
            shape, adjacent = (-1, heads, width), params.algo is RopeAlgo.GPT_J
            _rotate(tokens.reshape(shape), widened(sin[rows]), widened(cos[rows]), adjacent, out.reshape(shape))

        by_rows(rotate, heads * width, 0.5, [x], [y])
        return [y]


class Swiglu(DeviceOpDefinition[NoParams]):
    name = "swiglu"
    summary = "The gated activation of a feed-forward layer: `up * gate * sigmoid(gate)`."
    inputs = (Input("up", FLOATS, "Any shape."), Input("gate", FLOATS, "As up."))
    outputs = (Output("y", "As up."),)
    layout = ParamLayout(NoParams)
    notes = (ROUNDING_NOTE,)

    def reshape(self, shapes: Sequence[Shape], params: NoParams) -> list[Shape]:
        require_shape("gate", shapes[1], *shapes[0])
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: NoParams) -> list[DType]:
        return [common_type(self.inputs, dtypes)]

    def cpu_kernel(self) -> str:
        return "a vectorized loop"

    def compute(self, inputs: Sequence[Array], params: NoParams) -> list[Array]:
        y = new_output(inputs[0].shape, *self.dtype([inputs[0].dtype], params))
        by_rows(lambda _, *columns: _gate(*(column.reshape(-1) for column in columns)), 1, 1.0, inputs, [y])
        return [y]


@kernel
def _rotate(x: Floats3, sines: Floats2, cosines: Floats2, adjacent: bool, y: Out[Floats3]) -> None:
    half = sines.shape[1]
    for token in range(len(x)):
        sin, cos = sines[token], cosines[token]
        for head in range(x.shape[1]):
            source, target = x[token, head], y[token, head]
            if adjacent:
                for i in range(half):
                    a, b = source[2 * i], source[2 * i + 1]
                    target[2 * i], target[2 * i + 1] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]
            else:
                second_source, second_target = source[half:], target[half:]
                for i in range(half):
                    a, b = source[i], second_source[i]
                    target[i], second_target[i] = a * cos[i] - b * sin[i], a * sin[i] + b * cos[i]


@summing_kernel
def _gate(up: Floats1, gate: Floats1, y: Out[Floats1]) -> None:
    for i in range(len(y)):
        y[i] = gate[i] * sigmoid(gate[i]) * up[i]
