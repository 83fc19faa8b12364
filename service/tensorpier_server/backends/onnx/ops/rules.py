"""Refuses the attributes, shapes and sizes that ONNX's inference or ONNX Runtime's kernels would crash on."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier_server.spec.onnx_programs import Node, Operand
from tensorpier_server.spec.signature import FREE

Inputs: TypeAlias = Sequence[Operand | None]

# The positions of the inputs whose values decide a result's shape.
_SIZING: dict[str, Sequence[int]] = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "OneHot", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
MOST_SIZES = 1024
# Kernels loop over, and allocate for, the other axes of a tensor that takes no memory.
_MOST_OF_AN_EMPTY = 2**24

# Inputs that must not be empty, and those that must hold one element, by position.
_ALL = range(1024)
_NOT_EMPTY: dict[str, Sequence[int]] = {
    **dict.fromkeys(("ConvTranspose", "FeatureVectorizer", "MatMulInteger", "QLinearMatMul", "Scan"), _ALL),
    "RoiAlign": (0,),
}
_SCALARS: dict[str, Sequence[int]] = {"Loop": (0, 1), "NonMaxSuppression": (2, 3, 4)}
# The least and the most of an attribute, or of each of its elements, in whichever operator has it.
_BOUNDS: dict[str, tuple[float, float]] = {
    "inputdimensions": (1, 2**31 - 1),
    "max_skip_count": (0, 1024),
    "sampling_ratio": (0, 1024),
    "saturate": (0, 1),
    "training_mode": (0, 1),
}


def sizing(node: Node) -> list[str]:
    positions = (1,) if node.op.startswith("Reduce") else _SIZING.get(node.op, ())
    return [node.inputs[at] for at in positions if at < len(node.inputs) and node.inputs[at]]


def needs_definite_inputs(node: Node) -> bool:
    """Whether its rules must see its inputs' shapes, and the values of those that are `sizing`."""
    return node.op in _NOT_EMPTY or node.op in _SCALARS or node.op in _SHAPE_RULES


def check(node: Node, inputs: Inputs) -> None:
    """What is not known yet passes."""
    _check_attributes(node)
    sizes = sizing(node)
    for position, operand in enumerate(inputs):
        if operand is None or (shape := operand.shape) is None or FREE in shape:
            continue
        count, label = math.prod(shape), f"input {position} has the shape {list(shape)}"
        if count > MOST_SIZES and node.inputs[position] in sizes:
            raise Cause.BAD_SHAPE.error(f"{label}, which is too large for sizes or axes")
        if not count and position in _NOT_EMPTY.get(node.op, ()):
            raise Cause.BAD_SHAPE.error(f"{label}, and must not be empty")
        if not count and math.prod(filter(None, shape)) > _MOST_OF_AN_EMPTY:
            raise Cause.BAD_SHAPE.error(f"{label}; an empty tensor's other sizes may multiply to {_MOST_OF_AN_EMPTY}")
        if count != 1 and position in _SCALARS.get(node.op, ()):
            raise Cause.BAD_SHAPE.error(f"{label}, and must hold one element")
    if (rule := _SHAPE_RULES.get(node.op)) and all(each is None or each.is_definite for each in inputs):
        rule(node, inputs)


def _check_attributes(node: Node) -> None:
    attributes = node.attributes
    for name in attributes.keys() & _BOUNDS.keys():
        (least, most), value = _BOUNDS[name], attributes[name]
        if not all(least <= each <= most for each in (value if isinstance(value, list) else [value])):
            raise Cause.BAD_REQUEST.error(f"param {name} must be from {least} to {most}")
    if node.op.startswith("RandomNormal") and not np.float32(attributes.get("scale", 1)) > 0:
        raise Cause.BAD_REQUEST.error("param scale must be above 0")
    if node.op.startswith("RandomUniform") and not attributes.get("low", 0) <= attributes.get("high", 1):
        raise Cause.BAD_REQUEST.error("param low must not be above high")


_SHAPE_RULES: dict[str, Callable[[Node, Inputs], None]] = {}
