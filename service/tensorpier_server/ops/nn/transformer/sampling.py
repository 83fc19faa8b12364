"""Picking the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.checks import require_int32_positions
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.precision import widened
from tensorpier_server.ops.nn.transformer.operands import FLOATS
from tensorpier_server.ops.operands import INT32, DType, Input, Output
from tensorpier_server.ops.param_types import Float32, Int64
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, require_workspace

WORKSPACE_BYTES_A_LOGIT = 32


@dataclass(frozen=True, kw_only=True)
class SampleParams:
    random_val: Annotated[
        float,
        Float32(
            "The caller's uniform random number. Also `r`.", minimum=0, maximum=1, alias=("r", "random", "random_value")
        ),
    ] = 0.0
    topp: Annotated[
        float, Float32("The share of all probability to draw from. Also `top_p`.", minimum=0, maximum=1, alias="top_p")
    ] = 1.0
    topk: Annotated[
        int | None,
        Int64("How many of the largest to draw from; by default all. Also `top_k`.", minimum=1, alias="top_k"),
    ] = None
    temperature: Annotated[float, Float32("What the logits are divided by.", minimum=0)] = 1.0

    @property
    def greedy(self) -> bool:
        return 0 in (self.random_val, self.topp, self.temperature) or self.topk == 1


class RandomSample(DeviceOpDefinition[SampleParams]):
    name = "random_sample"
    summary = "Picks an index from logits by top-k and top-p sampling, with a random number that the caller supplies."
    inputs = (Input("logits", FLOATS, "[N], or [1, N] as `gemm` returns it."),)
    outputs = (Output("index", "An INT32 scalar."),)
    layout = ParamLayout(SampleParams)
    notes = (
        "If random_val, topp or temperature is 0, or topk is 1, it picks the first maximum.",
        "Otherwise, with c the running sums of `exp((x - max) / temperature)` from the largest logit down, it picks "
        "the first with `c >= random_val * min(c[topk - 1], topp * c[N - 1])`. A topk above N counts as N.",
        "Equal logits keep their order, and NaN counts as -inf. Where the threshold is within FP32's rounding of a "
        "running sum, backends may pick neighbours in that order.",
    )

    def reshape(self, shapes: Sequence[Shape], params: SampleParams) -> list[Shape]:
        (logits,) = shapes
        if not logits or not 0 < logits[-1] == math.prod(logits):
            raise Cause.BAD_SHAPE.error(f"input logits must be one row that is not empty, but {list(logits)} came")
        require_int32_positions("logits", logits[-1])
        return [()]

    def dtype(self, dtypes: Sequence[DType], params: SampleParams) -> list[DType]:
        return [INT32]

    def cpu_kernel(self) -> str:
        return "a partial sort and running sums"

    def compute(self, inputs: Sequence[Array], params: SampleParams) -> list[Array]:
        require_workspace(inputs[0].size * WORKSPACE_BYTES_A_LOGIT)
        logits = widened(inputs[0]).reshape(-1)
        logits = np.where(np.isnan(logits), -np.inf, logits)
        index = new_output((), INT32)
        index[...] = logits.argmax() if params.greedy else _drawn(logits, params)
        return [index]


def _drawn(logits: Array, params: SampleParams) -> int:
    order = by_score(logits, params.topk)
    largest = logits[order[0]]
    # Infinities make NaN, which fmax turns into no weight.
    weights = np.fmax(np.exp((logits - largest) / params.temperature), logits == largest)
    # Running sums in FP32 would drift. The threshold is in FP32, where 0.6 of five equal weights is just three.
    sums = weights[order].cumsum(dtype=np.float64).astype(np.float32)
    threshold = params.random_val * min(sums[-1], params.topp * np.float32(weights.sum(dtype=np.float64)))
    return int(order[sums.searchsorted(threshold)])
