"""A model's inputs and outputs, and the checks that a request must pass before it is queued."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorpier.protocol.documents import TensorMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.spec.tensors import Tensors

FREE = -1


class TensorSpec(NamedTuple):
    """The name, type and shape of one input or output. FREE marks a dimension of any size."""

    name: str
    element: ElementType
    shape: Shape | None  # None where even the rank is free
    optional: bool = False
    sequence: bool = False

    def metadata(self) -> TensorMetadata:
        return {"name": self.name, "datatype": self.element.name, "shape": self.dims()}

    def dims(self) -> list[int]:
        return [FREE] if self.shape is None else list(self.shape)


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs by name."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    # Where nothing says what a Python model takes or gives, any name is allowed beside those above.
    any_inputs: bool = field(default=False, kw_only=True)
    any_outputs: bool = field(default=False, kw_only=True)

    def check_inputs(self, label: str, given: Sequence[tuple[str, Array]]) -> Tensors:
        """Checks names, types and shapes. Returns the inputs by name, in the model's order."""
        by_name: Tensors = {}
        for name, array in given:
            if name in by_name or not (name in self.inputs or self.any_inputs):
                raise self.wrong_input(label, name, "was given twice" if name in by_name else "is unknown")
            by_name[name] = array
        ordered: Tensors = {}
        for name, spec in self.inputs.items():
            if name in by_name:
                ordered[name] = _checked(label, spec, by_name[name])
            elif not spec.optional:
                raise self.wrong_input(label, name, "is missing")
        return ordered | by_name if self.any_inputs else ordered

    def wrong_input(self, label: str, name: str, problem: str) -> OdlaError:
        return Cause.BAD_REQUEST.error(f"input {quoted(name)} {problem}; {label} has the inputs {_names(self.inputs)}")

    def check_outputs(self, label: str, wanted: Sequence[str]) -> tuple[str, ...]:
        for name in wanted:
            if name not in self.outputs and not self.any_outputs:
                raise Cause.BAD_REQUEST.error(
                    f"output {quoted(name)} is unknown; {label} has the outputs {_names(self.outputs)}"
                )
        return tuple(dict.fromkeys(wanted) if wanted else self.outputs)


def _checked(label: str, spec: TensorSpec, array: Array) -> Array:
    if array.dtype != spec.element.dtype:
        came = ElementType.of(array.dtype).name
        raise Cause.BAD_DTYPE.error(f"input {spec.name!r} of {label} must be {spec.element.name}, but {came} came")
    if spec.shape is None:
        return array
    if array.ndim == len(spec.shape):
        for expected, size in zip(spec.shape, array.shape, strict=True):
            if expected != size and expected != FREE:
                break
        else:
            return array
    hint = "; is the batch dimension missing?" if array.ndim == len(spec.shape) - 1 else ""
    raise Cause.BAD_SHAPE.error(
        f"input {spec.name!r} of {label} must have shape {list(spec.shape)} (-1 is any size), "
        f"but {list(array.shape)} came{hint}"
    )
