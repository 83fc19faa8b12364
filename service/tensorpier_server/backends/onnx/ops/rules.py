"""Refuses the attributes, shapes and sizes that ONNX's inference or ONNX Runtime's kernels would crash on."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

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

_RULES: dict[str, list[Callable[[Node, Inputs], None]]] = {}


def sizing(node: Node) -> list[str]:
    positions = (1,) if node.op.startswith("Reduce") else _SIZING.get(node.op, ())
    return [node.inputs[at] for at in positions if at < len(node.inputs) and node.inputs[at]]


def needs_definite_inputs(node: Node) -> bool:
    """Whether its rules must see its inputs' shapes, and the values of those that are `sizing`."""
    return node.op in _RULES


def check(node: Node, inputs: Inputs) -> None:
    """What is not known yet passes."""
    for name in sizing(node):
        operand = inputs[node.inputs.index(name)]
        if operand and operand.shape and FREE not in operand.shape and math.prod(operand.shape) > MOST_SIZES:
            raise Cause.BAD_SHAPE.error(f"an input that holds sizes or axes has the shape {list(operand.shape)}")
    for rule in _RULES.get(node.op, ()):
        rule(node, inputs)
