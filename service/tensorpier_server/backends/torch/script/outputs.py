"""Which part of `forward`'s result each output is, and its form as a tensor."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH
from tensorpier_server.spec.config_tensors import position_in

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def parts_of(result: object) -> dict[str, Any]:
    """The tensors, numbers and lists of numbers or strings within it, under the names that a `.pt2` model gives."""
    return {path or "output0": part for path, part in _parts(result, "")}


def select(result: object, names: Sequence[str]) -> dict[str, Any]:
    """The part for each name of a config: by key or path, or as in Triton, by NAME__index or in order."""
    parts = parts_of(result)
    has_keys = isinstance(result, dict) or hasattr(result, "_fields")
    # Triton takes a tuple's members in order, even under names such as output1.
    if all(name in parts for name in names) and (has_keys or any("." in name for name in names)):
        return {name: parts[name] for name in names}
    if isinstance(result, dict) and not parts.keys().isdisjoint(names):
        return {name: parts.get(name) for name in names}
    places = {name: at if (index := position_in(name)) is None else index for at, name in enumerate(names)}
    if len(set(places.values())) < len(names) and None in map(position_in, names):
        places = {name: at for at, name in enumerate(names)}
    members = dict(enumerate(parts.values()))
    return {name: members.get(at) for name, at in places.items()}


def as_tensor(name: str, part: object, element: ElementType | None = None) -> Any:
    """A torch tensor, or a numpy array of strings. It must be of the type `element`, if that is given."""
    label = f"output {quoted(name)}"
    if part is None:
        raise Cause.BAD_REQUEST.error(f"its config lists the {label}, but the model returned nothing for it")
    tensor = part if isinstance(part, torch.Tensor) else _from_python(label, part, element)
    if isinstance(tensor, torch.Tensor) and (tensor.dtype not in FROM_TORCH or tensor.layout is not torch.strided):
        raise Cause.BAD_DTYPE.error(
            f"{label} is a {tensor.layout} tensor of {tensor.dtype}, which cannot cross the wire"
        )
    if element not in (None, found := element_of(tensor)):
        raise Cause.BAD_DTYPE.error(
            f"its config says that {label} is {element and element.name}, but the model returned {found.name}"
        )
    return tensor


def element_of(tensor: Any) -> ElementType:
    return ElementType.of(FROM_TORCH[tensor.dtype] if isinstance(tensor, torch.Tensor) else tensor.dtype)


def _parts(value: object, path: str) -> Iterator[tuple[str, object]]:
    members: Mapping[Any, object]
    if isinstance(value, dict):
        members = value
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        members = dict(zip(value._fields, value, strict=True))
    elif isinstance(value, tuple) or (isinstance(value, list) and not _holds_scalars(value)):
        members = {f"{'' if path else 'output'}{at}": member for at, member in enumerate(value)}
    else:
        yield path, value
        return
    for key, member in members.items():
        yield from _parts(member, f"{path}.{key}" if path else str(key))


def _holds_scalars(value: list[Any]) -> bool:
    """TorchScript's lists have members of one type."""
    return not value or isinstance(value[0], str | int | float) or (type(value[0]) is list and _holds_scalars(value[0]))


def _from_python(label: str, part: Any, element: ElementType | None) -> Any:
    """Python's numbers have no width, so they take the config's."""
    array: Any = np.array(part, np.object_)
    kinds = set(map(type, array.flat))
    if kinds <= {str} and (kinds or element in (None, ElementType.BYTES)):
        return np.fromiter(map(str.encode, array.flat), np.object_, array.size).reshape(array.shape)
    if not kinds <= _NUMBERS.keys():
        raise Cause.BAD_DTYPE.error(f"{label} is a {type(part).__name__} that has no form as a tensor")
    own = _NUMBERS[next(iter(kinds), int)]
    wanted = TO_TORCH.get(element.dtype, own) if element else own
    try:
        return torch.tensor(part, dtype=wanted if wanted.is_floating_point or not own.is_floating_point else own)
    except RuntimeError:
        raise Cause.BAD_DTYPE.error(f"{label} has a value that its config's data_type cannot hold") from None
