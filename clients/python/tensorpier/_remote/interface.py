"""Turns a call of a remote module into a request, and its response into what the module would return."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tensorpier._remote.arguments import Example, Structure, Tensors, is_same_constant, leaves_by_name, require_plain
from tensorpier._remote.shapes import Assumptions, Axes, in_words
from tensorpier.protocol.arrays import to_array
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array


def output_names(count: int) -> list[str]:
    return [f"output:{position}" for position in range(count)]


class Interface:
    """The calls that an export is right for, and the form of its results. It keeps nothing of the module's."""

    def __init__(
        self,
        title: str,
        signature: inspect.Signature,
        example: Example,
        axes: Axes,
        assumptions: Assumptions,
        structure: Structure,
    ) -> None:
        self.title = title
        self.assumptions = assumptions
        self.structure = structure
        self._signature = signature
        self._constants = example.constants
        self._inputs = {
            name: (tensor.dtype, [-1 if axis in axes[name] else size for axis, size in enumerate(tensor.shape)])
            for name, tensor in example.tensors.items()
        }

    def __str__(self) -> str:
        return f"{self.title}({', '.join(f'{name}: {shape}' for name, (_, shape) in self._inputs.items())})"

    def take(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Tensors:
        """The tensors of a call, which is refused unless the export is right for it."""
        given = leaves_by_name(self._signature, args, kwargs)
        if odd := given.keys() ^ {*self._inputs, *self._constants}:
            where = "is not in the example" if min(odd) in given else "is in the example, but not in this call"
            raise Cause.BAD_REQUEST.error(f"argument {min(odd)!r} {where}")
        for name, constant in self._constants.items():
            if not is_same_constant(given[name], constant):
                raise Cause.BAD_REQUEST.error(f"argument {name!r} was exported as the constant {constant!r}")
        tensors = {name: self._checked(name, given[name]) for name in self._inputs}
        if broken := self.assumptions.broken(tuple(tuple(tensor.shape) for tensor in tensors.values())):
            raise Cause.BAD_SHAPE.error(f"the export of {self.title} holds only where {in_words(broken[0])}")
        return tensors

    def encode(self, tensors: Tensors) -> dict[str, Array]:
        return {
            name: to_array(name, tensor.detach().float() if tensor.dtype is torch.bfloat16 else tensor)
            for name, tensor in tensors.items()
        }

    def decode(self, outputs: Mapping[str, Array]) -> list[torch.Tensor]:
        arrays = [outputs[name] for name in output_names(len(self.structure.dtypes))]
        tensors = [torch.from_numpy(np.require(array, requirements=("A", "W"))) for array in arrays]
        return [tensor.to(dtype) for tensor, dtype in zip(tensors, self.structure.dtypes, strict=True)]

    def give(self, outputs: Mapping[str, Array], inputs: Tensors) -> Any:
        device = next(iter(inputs.values())).device
        return self.structure.fill(tensor.to(device) for tensor in self.decode(outputs))

    def _checked(self, name: str, given: Any) -> torch.Tensor:
        dtype, shape = self._inputs[name]
        if not isinstance(given, torch.Tensor):
            raise Cause.BAD_REQUEST.error(f"argument {name!r} must be a torch tensor, not {type(given).__name__}")
        require_plain(name, given)
        if given.dtype is not dtype:
            raise Cause.BAD_DTYPE.error(f"argument {name!r} was exported as {dtype}, but is {given.dtype}")
        sizes = list(given.shape)
        if len(sizes) != len(shape) or any(due not in (-1, size) for due, size in zip(shape, sizes, strict=True)):
            raise Cause.BAD_SHAPE.error(
                f"argument {name!r} was exported with the shape {shape}, but has {sizes}; free_axes frees more axes"
            )
        if any(due == -1 and not size for due, size in zip(shape, sizes, strict=True)):
            raise Cause.BAD_SHAPE.error(f"argument {name!r} has the shape {sizes}, but a free axis cannot be empty")
        return given
