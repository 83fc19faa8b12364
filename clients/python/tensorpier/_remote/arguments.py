"""A module's arguments and results, as flat tensors and the constants around them."""

import inspect
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from tensorpier.protocol.errors import Cause

Tensors: TypeAlias = dict[str, torch.Tensor]
# Any other object may hold tensors, which a trace would take for constants.
CONSTANT_TYPES = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)


def leaves_by_name(signature: inspect.Signature, args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The same for every spelling of one call. What is nested has a name such as `batch.image` or `pair.0`."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as failure:
        raise Cause.BAD_REQUEST.error(f"the arguments do not fit the module's forward: {failure}") from None
    leaves: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            for key, each in value.items():
                _add(leaves, key, each)
        elif not is_same_constant(value, parameter.default):
            _add(leaves, name, value)
    return leaves


def _add(leaves: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(value, Mapping | tuple | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            _add(leaves, f"{name}.{key}", each)
    elif name in leaves:
        raise Cause.BAD_REQUEST.error(f"two arguments have the name {name!r}")
    else:
        leaves[name] = value


def is_same_constant(one: Any, other: Any) -> bool:
    return type(one) is type(other) and isinstance(one, CONSTANT_TYPES) and one == other


class Example:
    """The call that a module is exported for. Its tensors are copies, and can be swapped for others."""

    def __init__(self, signature: inspect.Signature, given: Any) -> None:
        if isinstance(given, Mapping):
            call: Any = (), dict(given)
        elif isinstance(given, torch.Tensor | tuple):
            call = (given,) if isinstance(given, torch.Tensor) else tuple(given), {}
        else:
            raise Cause.BAD_REQUEST.error(
                "the example must be a torch tensor, a tuple of arguments or a dict of keyword arguments, "
                f"but is of type {type(given).__name__}"
            )
        # A tensor that is given twice becomes two, or the trace would have one input for both.
        call = pytree.tree_map(_own_copy, call)
        leaves = leaves_by_name(signature, *call)
        self.tensors: Tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        self.constants = {name: leaf for name, leaf in leaves.items() if name not in self.tensors}
        for name, constant in self.constants.items():
            if not isinstance(constant, CONSTANT_TYPES):
                raise Cause.BAD_REQUEST.error(
                    f"argument {name!r} is of type {type(constant).__name__}; pass torch tensors, numbers, strings "
                    "and None, or tuples, lists and dicts of those"
                )
        if not self.tensors:
            raise Cause.BAD_REQUEST.error("the example holds no tensor")
        self._leaves, self._spec = pytree.tree_flatten(call)
        positions = {id(leaf): position for position, leaf in enumerate(self._leaves)}
        self._positions = [positions[id(tensor)] for tensor in self.tensors.values()]

    def call(self, module: torch.nn.Module, tensors: Iterable[torch.Tensor]) -> Any:
        """Calls the module as the example does, with these tensors in the place of its own."""
        leaves = list(self._leaves)
        for position, tensor in zip(self._positions, tensors, strict=True):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return module(*args, **kwargs)


def _own_copy(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):  # such as a tokenizer's result, which is no dict
        return pytree.tree_map(_own_copy, dict(leaf))
    if not isinstance(leaf, torch.Tensor):
        return leaf
    require_plain("an input", leaf)
    return leaf.detach().clone(memory_format=torch.contiguous_format)


def require_plain(label: str, tensor: torch.Tensor) -> None:
    if tensor.is_complex() or tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided:
        raise Cause.BAD_DTYPE.error(f"{label} is a complex, quantized, nested or sparse tensor, which is not supported")


class Structure:
    """What a module returns, without its tensors."""

    def __init__(self, result: Any) -> None:
        paths, self._spec = pytree.tree_flatten_with_path(result)
        self._constants: dict[int, Any] = {}
        self.labels: list[str] = []
        self.dtypes: list[torch.dtype] = []
        for position, (path, leaf) in enumerate(paths):
            label = f"output{pytree.keystr(path)}"
            if isinstance(leaf, torch.Tensor):
                require_plain(label, leaf)
                self.labels.append(label)
                self.dtypes.append(leaf.dtype)
            elif isinstance(leaf, str | None):  # a number may have come from a size or a value
                self._constants[position] = leaf
            else:
                kind = type(leaf).__name__
                cure = "pass use_cache=False in the example" if kind.endswith("Cache") else "return a tensor for it"
                raise Cause.BAD_REQUEST.error(f"{label} is of type {kind}, which an export cannot return; {cure}")
        if not self.labels:
            raise Cause.BAD_REQUEST.error("the module returns no tensor")

    def matches(self, other: "Structure") -> bool:
        return (self.labels, self.dtypes, self._constants) == (other.labels, other.dtypes, other._constants)

    def fill(self, tensors: Iterable[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [self._constants[at] if at in self._constants else next(rest) for at in range(self._spec.num_leaves)]
        return pytree.tree_unflatten(leaves, self._spec)


def tensors_of(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
