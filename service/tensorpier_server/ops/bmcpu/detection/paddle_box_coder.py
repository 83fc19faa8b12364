"""Boxes to deltas against priors, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.decoding import centre_and_size, decoded_box, divided, four_at, put_four, scaled
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.kernels.arguments import Doubles1, Doubles2, Floats1, Floats2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32, Text
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_ENCODE, _DECODE = "encode_center_size", "decode_center_size"


@dataclass(frozen=True, kw_only=True)
class BoxCoderParams:
    axis: Annotated[int, Int32("To decode: 0 if priors run along Q, 1 if along R.", offset=0, minimum=0, maximum=1)] = 0
    box_normalized: Annotated[bool, Bool("If false, a box's width is x2 - x1 + 1.", offset=4)] = True
    code_type_len: Annotated[int | None, Int32("How much of code_type counts; all by default.", offset=8)] = None
    code_type: Annotated[str, Text(f"{_ENCODE} or {_DECODE}.", offset=12, count=32, length="code_type_len")] = _ENCODE

    def __post_init__(self) -> None:
        if self.code_type.lower() not in (_ENCODE, _DECODE):
            raise Cause.BAD_REQUEST.error(
                f"param code_type must be {_ENCODE} or {_DECODE}, but {quoted(self.code_type)} came"
            )

    @property
    def encodes(self) -> bool:
        return self.code_type.lower() == _ENCODE


class PaddleBoxCoder(OpDefinition[BoxCoderParams]):
    name = "paddle_box_coder"
    number = 59
    summary = "Encodes boxes as deltas against priors, or decodes such deltas, as Paddle's box_coder."
    inputs = (
        Input("priors", REALS, "[M, 4]: x1, y1, x2, y2."),
        Input(
            "prior_var", REALS, "[M, 4]: variances. With two inputs this one is left out, and all are 1.", optional=True
        ),
        Input("target", REALS, "To encode, boxes [R, 4]. To decode, deltas [R, Q, 4]."),
    )
    outputs = (Output("coded", "FP32: deltas [R, M, 4] for every target against every prior, or boxes [R, Q, 4]."),)
    layout = ParamLayout(BoxCoderParams, struct_size=44)
    notes = (
        "To decode, Q must be M with axis 0, and R must be M with axis 1. Nothing is clipped.",
        "To encode, a target's centre is (x1 + x2) / 2 even if box_normalized is false, as in Paddle.",
        "code_type may be in any letter case.",
    )
    differences = ("An unknown code_type is refused; the vendor's library decodes.",)

    def inputs_for(self, count: int, params: BoxCoderParams) -> Sequence[Input]:
        return self.inputs[::2] if count == 2 else super().inputs_for(count, params)

    def reshape(self, shapes: Sequence[Shape], params: BoxCoderParams) -> list[Shape]:
        priors, *variances, target = shapes
        require_shape("priors", priors, "M", 4)
        if variances:
            require_shape("prior_var", variances[0], *priors)
        if params.encodes:
            require_shape("target", target, "R", 4)
            return [(target[0], *priors)]
        require_shape("target", target, priors[0] if params.axis else "R", "Q" if params.axis else priors[0], 4)
        return [target]

    def dtype(self, dtypes: Sequence[DType], params: BoxCoderParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: BoxCoderParams) -> list[Array]:
        priors, *given, target = inputs
        coded = new_output(self.reshape([array.shape for array in inputs], params)[0])
        if not coded.size:
            return [coded]
        variances = given[0] if given else np.ones_like(priors)
        pixel = np.float32(not params.box_normalized)
        if params.encodes:
            _encode(priors, variances, target, pixel, coded)
        else:
            # With one box for each prior, the two axes mean the same, and a single row is quicker.
            by_row = params.axis == 1 and coded.size > priors.size
            rows = coded.shape[0] if coded.size > priors.size else 1
            arguments = (priors.reshape(-1), variances.reshape(-1), target.reshape(rows, -1), by_row, pixel)
            boxes = coded.reshape(rows, -1)
            spread(len(priors), 3 * coded.size / priors.size, lambda *chunk: _decode(*arguments, boxes, *chunk))
        return [coded]


def _encode(priors: Array, variances: Array, targets: Array, pixel: Single, deltas: Array) -> None:
    """Each delta is a difference over a divisor, so logarithms are taken for each box and not for each pair."""
    origins, divisors = np.empty(priors.shape), np.empty_like(priors)
    _describe_priors(priors, variances, pixel, origins, divisors)
    arguments = (targets, pixel, origins.reshape(-1), divisors.reshape(-1), deltas.reshape(len(targets), -1))
    spread(len(targets), 20 + 2 * len(priors), lambda *chunk: _encode_rows(*arguments, *chunk))


@routine
def _log_of_side(side: Single) -> np.float64:
    """In float64, since most of its digits may cancel."""
    return np.log(np.float64(abs(side)))  # type: ignore[no-any-return]


@kernel
def _describe_priors(
    priors: Floats2, variances: Floats2, pixel: Single, origins: Out[Doubles2], divisors: Out[Floats2]
) -> None:
    for prior in range(len(priors)):
        for axis in range(2):
            centre, size = centre_and_size(priors[prior, axis], priors[prior, axis + 2], pixel)
            origins[prior, axis], origins[prior, axis + 2] = centre, _log_of_side(size)
            divisors[prior, axis], divisors[prior, axis + 2] = size * variances[prior, axis], variances[prior, axis + 2]


@kernel
def _encode_rows(
    targets: Floats2, pixel: Single, origins: Doubles1, divisors: Floats1, deltas: Out[Floats2], first: int, last: int
) -> None:
    for target in range(first, last):
        (x1, y1, x2, y2), row = four_at(targets[target], 0), deltas[target]
        x, y = (x1 + x2) / np.float32(2), (y1 + y2) / np.float32(2)
        log_width, log_height = _log_of_side(x2 - x1 + pixel), _log_of_side(y2 - y1 + pixel)
        for prior in range(len(row) // 4):
            origin = four_at(origins, prior)
            shifts = np.float32(x - origin[0]), np.float32(y - origin[1])
            growths = np.float32(log_width - origin[2]), np.float32(log_height - origin[3])
            put_four(row, prior, divided(shifts + growths, four_at(divisors, prior)))


@kernel
def _decode(
    priors: Floats1,
    variances: Floats1,
    deltas: Floats2,
    by_row: bool,
    pixel: Single,
    boxes: Out[Floats2],
    first: int,
    last: int,
) -> None:
    """Decodes what belongs to some of the priors: their rows if `by_row`, and otherwise their columns."""
    if by_row:
        for row in range(first, last):
            prior, variance, moves, results = four_at(priors, row), four_at(variances, row), deltas[row], boxes[row]
            for k in range(len(moves) // 4):
                put_four(results, k, decoded_box(prior, scaled(four_at(moves, k), variance), pixel))
    else:
        part = slice(4 * first, 4 * last)
        sources, factors = priors[part], variances[part]
        for row in range(len(deltas)):
            moves, results = deltas[row][part], boxes[row][part]
            for k in range(last - first):
                move = scaled(four_at(moves, k), four_at(factors, k))
                put_four(results, k, decoded_box(four_at(sources, k), move, pixel))
