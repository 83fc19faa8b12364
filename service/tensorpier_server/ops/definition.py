"""What the author of an op writes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic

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
    summary: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    layout: ParamLayout[P]

    def output_names(self, params: P) -> list[str]:
        return [output.name for output in self.outputs]

    @abstractmethod
    def reshape(self, shapes: Sequence[Shape], params: P) -> list[Shape]:
        """The output shapes, as far as shapes and params tell them. Refuses shapes that do not fit together."""

    @abstractmethod
    def dtype(self, dtypes: Sequence[DType], params: P) -> list[DType]: ...

    def largest_shapes(self, inputs: Sequence[Array], params: P) -> list[Shape]:
        """Shapes that no output exceeds. An op whose sizes arrive in scalar inputs reads them here."""
        return self.reshape([array.shape for array in inputs], params)

    @abstractmethod
    def compute(self, inputs: Sequence[Array], params: P) -> list[Array]:
        """New, contiguous outputs for inputs that `largest_shapes` and `dtype` accepted.

        A client may still be writing to the inputs, so an index or a size is copied first and then checked.
        """
