"""Lets `einops.rearrange` and its siblings take resident tensors. einops finds a backend among its class's heirs."""

from collections.abc import Sequence
from typing import Any

from einops._backends import AbstractBackend

from tensorpier._xp.nodes import is_float
from tensorpier._xp.tensor import ResidentTensor


class ResidentBackend(AbstractBackend):
    """einops' calls, in terms of `Client.xp`."""

    framework_name = "tensorpier"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, ResidentTensor)

    def is_float_type(self, x: ResidentTensor) -> bool:
        return is_float(x.dtype)

    def to_numpy(self, x: ResidentTensor) -> Any:
        return x.numpy()

    def reshape(self, x: ResidentTensor, shape: Sequence[int]) -> Any:
        return x.__array_namespace__().reshape(x, shape)

    def transpose(self, x: ResidentTensor, axes: Sequence[int]) -> Any:
        return x.__array_namespace__().permute_dims(x, axes)

    def reduce(self, x: ResidentTensor, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x.__array_namespace__(), operation)(x, axis=axes)

    def add_axis(self, x: ResidentTensor, new_position: int) -> Any:
        return x.__array_namespace__().expand_dims(x, axis=new_position)

    def tile(self, x: ResidentTensor, repeats: Sequence[int]) -> Any:
        return x.__array_namespace__().tile(x, repeats)

    def stack_on_zeroth_dimension(self, tensors: list[ResidentTensor]) -> Any:
        return tensors[0].__array_namespace__().stack(tensors)

    def concat(self, tensors: Sequence[ResidentTensor], axis: int) -> Any:
        return tensors[0].__array_namespace__().concat(tensors, axis=axis)

    def einsum(self, pattern: str, *_: ResidentTensor) -> Any:
        raise NotImplementedError("pier.xp has no einsum; use xp.tensordot, or the op onnx.Einsum")
