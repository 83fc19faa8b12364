"""y = outer_scale * exp(inner_scale * x), as Caffe's Exp layer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SUB_OP = 0


@dataclass
class Params:
    inner_scale: float = 1.0
    outer_scale: float = 1.0


def reshape(shapes: list[tuple[int, ...]], params: Params) -> list[tuple[int, ...]]:
    if len(shapes) != 1:
        raise ValueError(f"takes one input, but {len(shapes)} came")
    return shapes


def dtype(dtypes: list[np.dtype[np.generic]], params: Params) -> list[type[np.float32]]:
    if len(dtypes) != 1:
        raise ValueError(f"takes one input, but {len(dtypes)} came")
    if dtypes[0].kind not in "fiu":
        raise TypeError(f"takes floats or integers, but {dtypes[0]} came")
    return [np.float32]


def process(inputs: list[NDArray[np.generic]], params: Params) -> list[NDArray[np.float32]]:
    x = inputs[0].astype(np.float32)
    return [params.outer_scale * np.exp(params.inner_scale * x)]
