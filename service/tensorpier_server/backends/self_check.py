"""The self-check that a fast path passes before it serves: it must agree with the plain run on seeded probe inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.spec.shape_rules import Shapes
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import Tensors

HostRun: TypeAlias = Callable[[Tensors], Tensors]

# The largest relative error (L2) of an output. Rounding in real models stays under a third of these, and mixed-up
# inputs, rows or weights give errors near 1. FP32 leaves room for TF32, whose kernels change with shape and layout.
_TOLERANCES = {ElementType.FP32: 0.01, ElementType.FP16: 0.03, ElementType.BF16: 0.15}
# Rounding flips an argmax or a comparison at a near tie. This many times the tolerance of such values may differ.
_FLIPS = 3
# Values beyond this stand for infinity, as a mask's finfo(float32).min does.
_HUGE = 1e30


class Mismatch(Exception):
    """A fast path's outputs are not those of the plain run."""


def tolerance(precision: str | None, *elements: ElementType) -> float:
    """For a model with this `precision` option, whose own tensors have these types."""
    asked = ElementType[precision.upper()] if precision else ElementType.FP32
    return max(_TOLERANCES.get(element, 0.0) for element in (asked, *elements))


def probe(signature: Signature, shapes: Shapes, seed: int) -> Tensors:
    """Inputs that nearly any model accepts. Those of an even seed and of the next one always differ."""
    return {
        name: _draw(signature.inputs[name].element.dtype, shape, seed, position)
        for position, (name, shape) in enumerate(shapes.items())
    }


def check(fast: HostRun, plain: HostRun, probes: Sequence[Tensors], tolerance: float) -> float:
    """Returns the largest error of an output. Raises `Mismatch`, or whatever either run raises.

    Errors are pooled over the probes, so that one small output near zero does not decide.
    """
    # Copied, since a run may reuse its output buffers.
    due = [{name: np.array(array) for name, array in plain(inputs).items()} for inputs in probes]
    got = [{name: np.array(array) for name, array in fast(inputs).items()} for inputs in probes]
    for theirs, ours in zip(due, got, strict=True):
        if _layout(theirs) != _layout(ours):
            raise Mismatch(f"its outputs are {_layout(ours)}, and the plain run's are {_layout(theirs)}")
    errors = [compare(name, [each[name] for each in got], [each[name] for each in due], tolerance) for name in due[0]]
    return max(errors, default=0.0)


def _draw(dtype: np.dtype[np.generic], shape: Shape, seed: int, position: int) -> Array:
    if dtype.hasobject:
        return np.full(shape, str(seed).encode(), np.object_)
    if dtype.kind in "iub":
        # Integers are often indices or masks: 0 and 1 suit both, if no row is masked entirely.
        bits = np.random.default_rng([seed // 2, position]).integers(2, size=shape, dtype=np.uint8)
        drawn = np.asarray(bits ^ (seed % 2))
        if len(shape) > 1 and shape[-1] > 1:
            drawn[..., 0] = 1
        return drawn.astype(dtype)
    # Positive, for logarithms and roots. Each row has its own scale, since models map all even noise to one output.
    random = np.random.default_rng([seed, position])
    scales = random.uniform(0.1, 1, shape[:1] + (1,) * (len(shape) - 1)).astype(np.float32)
    return np.asarray((random.random(shape, np.float32) + 0.01) * scales).astype(dtype)


def _layout(outputs: Mapping[str, Array]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in outputs.items()}


def compare(name: str, got: Sequence[Array], due: Sequence[Array], tolerance: float) -> float:
    """Returns one output's error over some runs, or raises `Mismatch`."""
    ours, theirs = (np.concatenate([array.reshape(-1) for array in arrays]) for arrays in (got, due))
    if theirs.dtype.kind in "iubO":
        if (flipped := np.count_nonzero(ours != theirs)) > _FLIPS * tolerance * theirs.size:
            raise Mismatch(f"{flipped} of {theirs.size} values of output {name!r} differ from the plain run's")
        return 0.0
    error = _relative_error(ours, theirs)
    if np.isinf(error):
        raise Mismatch(f"output {name!r} overflows, or has NaN, where the plain run's does not")
    if error > tolerance:
        raise Mismatch(f"output {name!r} differs from the plain run's by {error:.2g}, over the limit of {tolerance:g}")
    # An output that depends little on the inputs would pass even if they were never read.
    for at in range(1, len(got)):
        if np.array_equal(got[at - 1], got[at]) and _relative_error(due[at - 1], due[at]) > tolerance / 10:
            raise Mismatch(f"output {name!r} does not change with the inputs")
    return error


def _relative_error(got: Array, due: Array) -> float:
    """Infinite unless NaN and infinities are in the same places in both."""
    ours, theirs = (array.astype(np.complex128 if due.dtype.kind == "c" else np.float64) for array in (got, due))
    finite = np.abs(theirs) < _HUGE
    if not np.array_equal(finite, np.abs(ours) < _HUGE):
        return np.inf
    if not finite.all():
        if not np.array_equal(np.sign(ours[~finite].real), np.sign(theirs[~finite].real), equal_nan=True):
            return np.inf
        ours, theirs = ours[finite], theirs[finite]
    difference, size = (float(np.sqrt(np.sum(np.abs(each) ** 2))) for each in (ours - theirs, theirs))
    return difference / max(size, 1e-20)
