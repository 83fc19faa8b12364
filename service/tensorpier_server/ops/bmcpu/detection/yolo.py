"""The activation of a YOLO head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.scalars import sigmoid
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Floats1, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

# The channels of one anchor, in every kind of YOLO head.
X, Y, WIDTH, HEIGHT, OBJECTNESS, FIRST_CLASS = range(6)


@dataclass(frozen=True, kw_only=True)
class YoloParams:
    classes: Annotated[int, Int32("How many class logits each anchor has.", offset=0, minimum=0)]
    num: Annotated[int, Int32("How many anchors each cell has.", offset=4, minimum=1)] = 3

    @property
    def channels(self) -> int:
        return self.num * (FIRST_CLASS + self.classes)


class Yolo(OpDefinition[YoloParams]):
    name = "yolo"
    number = 7
    summary = "The activation of Darknet's yolo layer: a sigmoid on every channel but the widths and heights."
    inputs = (Input("data", REALS, "[N, C, H, W]; each anchor has x, y, w, h, objectness, and then the class logits."),)
    outputs = (Output("activated", "FP32, in the shape of data."),)
    layout = ParamLayout(YoloParams, struct_size=8)
    notes = ("C must be at least num * (5 + classes). Channels beyond those are copied.", "No box is decoded.")

    def reshape(self, shapes: Sequence[Shape], params: YoloParams) -> list[Shape]:
        require_shape("data", shapes[0], "N", "C", "H", "W")
        if shapes[0][1] < params.channels:
            raise Cause.BAD_SHAPE.error(
                f"input data must have at least num * (5 + classes) = {params.channels} channels, "
                f"but {shapes[0][1]} came"
            )
        return [shapes[0]]

    def dtype(self, dtypes: Sequence[DType], params: YoloParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: YoloParams) -> list[Array]:
        data = inputs[0]
        activated = new_output(data.shape)
        if data.size:
            # One long loop, and then putting a few channels back, beats a loop for each channel.
            sigmoids(data, activated)
            _sizes(activated, params)[...] = _sizes(data, params)
            activated[:, params.channels :] = data[:, params.channels :]
        return [activated]


def sigmoids(logits: Array, out: Array | None = None) -> Array:
    out = np.empty(logits.shape, FP32) if out is None else out
    values, results = logits.ravel(), out.reshape(-1)
    spread(logits.size, 0.7, lambda first, last: _sigmoids(values[first:last], results[first:last]))
    return out


def _sizes(head: Array, params: YoloParams) -> Array:
    by_anchor = head[:, : params.channels].reshape(len(head), params.num, FIRST_CLASS + params.classes, -1)
    return by_anchor[:, :, WIDTH:OBJECTNESS]


@kernel
def _sigmoids(values: Floats1, results: Out[Floats1]) -> None:
    for i in range(len(values)):
        results[i] = sigmoid(values[i])
