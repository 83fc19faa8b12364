"""What the author of an op writes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.operands import DType, Input, Output
from tensorpier_server.ops.params import P, ParamLayout


class OpDefinition(ABC, Generic[P]):
    """An op's declaration and its own rules.

    `Op` checks what the declaration says before it calls these methods, turns numpy's floating-point warnings off
    around them, and puts the op's name in front of their refusals.
    """

    name: str
    number: int | None = None
    sub_op: int | None = None
    summary: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    layout: ParamLayout[P]
    # The outputs' sizes depend on the data, so `reshape` gives only a bound.
    sized_by_data = False
    # For the reference page: rules that the summaries leave out, and where we knowingly differ from the vendor.
    notes: tuple[str, ...] = ()
    differences: tuple[str, ...] = ()

    def inputs_for(self, count: int, params: P) -> Sequence[Input]:
        """The declaration of each of this many inputs. Refuses a wrong count."""
        repeats = next((declared.repeats for declared in self.inputs if declared.repeats is not None), None)
        listed = len(self.inputs)
        if repeats is None:
            fewest, most = sum(not declared.optional for declared in self.inputs), listed
        else:
            fewest, most = listed - 1 + repeats[0], listed - 1 + repeats[-1]
        if not fewest <= count <= most:
            due = str(most) if fewest == most else f"{fewest} to {most}"
            names = ", ".join(declared.name + ("" if declared.repeats is None else "...") for declared in self.inputs)
            raise Cause.BAD_REQUEST.error(f"takes {due} inputs ({names}), but {count} came")
        if repeats is None:
            return self.inputs[:count]
        groups = ([each] if each.repeats is None else each.times(count - listed + 1) for each in self.inputs)
        return [declared for group in groups for declared in group]

    def output_names(self, input_count: int, params: P) -> list[str]:
        """Distinct names, one for each tensor that this call returns."""
        return [output.name for output in self.outputs]

    @abstractmethod
    def reshape(self, shapes: Sequence[Shape], params: P) -> list[Shape]:
        """The output shapes, as far as shapes and params tell them. Refuses shapes that do not fit together."""

    @abstractmethod
    def dtype(self, dtypes: Sequence[DType], params: P) -> list[DType]: ...

    def reads_sizes(self, input_count: int) -> bool:
        """Whether `exact_shapes` may look at values. If not, its verdict on some shapes and types is remembered."""
        return type(self).exact_shapes is not OpDefinition.exact_shapes

    def exact_shapes(self, inputs: Sequence[Array], params: P) -> list[Shape] | None:
        """The shapes of a run's outputs, or None if only the run can tell. Refuses what `reshape` would.

        An op whose sizes arrive in tensors of a few elements reads them here. The server calls this before it queues
        a request, on the inputs as they came, so it makes no pass over the data and calls no kernel.
        """
        shapes = self.reshape([array.shape for array in inputs], params)
        return None if self.sized_by_data else shapes

    @abstractmethod
    def compute(self, inputs: Sequence[Array], params: P) -> list[Array]:
        """New, contiguous outputs for aligned, contiguous inputs that `exact_shapes` and `dtype` accepted.

        A client may still be writing to the inputs, so an index or a size is read once, and checked before its use.
        """
