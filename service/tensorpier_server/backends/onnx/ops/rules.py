"""Refuses the attributes, shapes and sizes that ONNX's inference or ONNX Runtime's kernels would crash on."""

import itertools
import math
import re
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
    **dict.fromkeys(
        ("CausalConvWithState", "ConvTranspose", "FeatureVectorizer", "MatMulInteger", "QLinearMatMul", "Scan"), _ALL
    ),
    "QLinearConv": (3,),
    **dict.fromkeys(("InstanceNormalization", "RoiAlign"), (0,)),
}
_SCALARS: dict[str, Sequence[int]] = {"Loop": (0, 1), "NonMaxSuppression": (2, 3, 4)}
_LOCALE = re.compile(r"(\w[\w.@-]*)?", re.ASCII)
# The least and the most of an attribute, or of each of its elements, in whichever operator has it.
_BOUNDS: dict[str, tuple[float, float]] = {
    "inputdimensions": (1, 2**31 - 1),
    "max_skip_count": (0, 1024),
    "qk_matmul_output_mode": (0, 3),
    "sampling_ratio": (0, 1024),
    "saturate": (0, 1),
    "training_mode": (0, 1),
}


def sizing(node: Node) -> list[str]:
    positions = (1,) if node.op.startswith("Reduce") else _SIZING.get(node.op, ())
    return [node.inputs[at] for at in positions if at < len(node.inputs) and node.inputs[at]]


def shapes_needed(node: Node) -> list[str]:
    """The inputs whose shapes its checks must have seen before it runs."""
    positions = _ALL if node.op in _SHAPE_RULES else _NOT_EMPTY.get(node.op) or _SCALARS.get(node.op, ())
    return [*sizing(node), *(name for at, name in enumerate(node.inputs) if name and at in positions)]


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
    if not _LOCALE.fullmatch(attributes.get("locale", "")):  # libc would read any other as a path
        raise Cause.BAD_REQUEST.error("param locale must be a name such as en_US.UTF-8")
    if attributes.get("num_outputs", len(node.outputs)) != len(node.outputs):
        raise Cause.BAD_REQUEST.error(f"param num_outputs must be the number of outputs, {len(node.outputs)}")
    if node.op == "TfIdfVectorizer":
        ends = [*attributes["ngram_counts"], len(attributes.get("pool_strings") or attributes.get("pool_int64s", ()))]
        grams = sum(max(end - start, 0) // n for n, (start, end) in enumerate(itertools.pairwise(ends), 1))
        if len(attributes["ngram_indexes"]) < grams:
            raise Cause.BAD_REQUEST.error(f"param ngram_indexes needs an entry for each of the {grams} n-grams")
    if node.op.startswith("RandomNormal") and not np.float32(attributes.get("scale", 1)) > 0:
        raise Cause.BAD_REQUEST.error("param scale must be above 0")
    if node.op.startswith("RandomUniform") and not attributes.get("low", 0) <= attributes.get("high", 1):
        raise Cause.BAD_REQUEST.error("param low must not be above high")


def _check_window(node: Node, inputs: Inputs) -> None:
    """A kernel visits the padding too, and cannot be interrupted."""
    sizes = inputs[0].shape[2:] if inputs[0] and inputs[0].shape else ()
    if any(window > 2 * size + 64 for window, size in zip(node.attributes["kernel_shape"], sizes, strict=False)):
        raise Cause.BAD_SHAPE.error(f"param kernel_shape is more than twice the input's {list(sizes)}")


def _check_pairs(node: Node, inputs: Inputs) -> None:
    """The kernel would leave the odd element unwritten."""
    shape = (inputs[0] and inputs[0].shape) or (0,)
    head = shape[-1] // max(node.attributes.get("num_heads", 1), 1) if len(shape) == 3 else shape[-1]
    if (width := node.attributes.get("rotary_embedding_dim") or head) % 2:
        raise Cause.BAD_SHAPE.error(f"it rotates pairs, and cannot rotate {width} elements of a head")


def _check_features(node: Node, inputs: Inputs) -> None:
    if not ((inputs[0] and inputs[0].shape) or (0,))[-1]:
        raise Cause.BAD_SHAPE.error("its input has no features")


def _check_slices(node: Node, inputs: Inputs) -> None:
    if "axis" in node.attributes and inputs[0] and 0 in (inputs[0].shape or ()):
        raise Cause.BAD_SHAPE.error("with param axis, its input must not be empty")


_SHAPE_RULES: dict[str, Callable[[Node, Inputs], None]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _check_window),
    **dict.fromkeys(("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"), _check_features),
    "RotaryEmbedding": _check_pairs,
    "Unique": _check_slices,
}
