"""Which argument of `forward` each input is, and how it is passed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.spec.config_tensors import Listed, position_in

_TENSOR, _DICT = "Tensor", "Dict[str, Tensor]"
# The kinds of numpy types that each of Python's takes.
_SCALARS = {"str": "O", "int": "iu", "float": "fV", "bool": "b"}


class Arguments:
    """The arguments of a module's `forward`, and the inputs that fill them."""

    def __init__(self, schema: Any, listed: Sequence[Listed]) -> None:
        _, *self._arguments = schema.arguments
        self._defaults = [each.default_value if each.has_default_value() else None for each in self._arguments]
        self._types = [_without_optional(each.type) for each in self._arguments]
        names = [each.name for each in listed]
        self._in_a_dict = self._types[:1] == [_DICT] and all(map(_may_be_left_out, self._arguments[1:]))
        self._places = dict.fromkeys(names, 0) if self._in_a_dict else self._places_of(names)
        needed = (each.name for at, each in enumerate(self._arguments) if at not in self._places.values())
        missing = set(needed) - {each.name for each in self._arguments if _may_be_left_out(each)}
        if missing or any(each.element is None for each in listed):
            raise self._needs_a_config()
        for each in listed:
            self._check_type(each)

    def may_be_left_out(self, name: str) -> bool:
        return self._in_a_dict or _may_be_left_out(self._arguments[self._places[name]])

    def filled(self, inputs: Mapping[str, Any]) -> list[Any]:
        """`inputs` are tensors, or numpy arrays of strings."""
        if self._in_a_dict:
            return [dict(inputs), *self._defaults[1:]]
        # The model may write to a default too.
        values = [each.clone() if isinstance(each, torch.Tensor) else each for each in self._defaults]
        for name, tensor in inputs.items():
            values[self._places[name]] = _as_type(name, tensor, self._types[self._places[name]])
        return values

    def _places_of(self, names: Sequence[str]) -> dict[str, int]:
        """As in Triton: by the arguments' names, by NAME__index, or in order. A control input always has an index."""
        own = {each.name: at for at, each in enumerate(self._arguments)}
        indexed = {name: at for name in names if name not in own and (at := position_in(name)) is not None}
        in_order = {name: at for at, name in enumerate(names)}
        places = {name: own[name] for name in names if name in own} | indexed
        if len(set(places.values())) < len(names):
            places = in_order | indexed
        if len(set(places.values())) < len(names):
            places = in_order
        for name, at in places.items():
            if at >= len(own):
                raise Cause.BAD_REQUEST.error(
                    f"its config lists the input {quoted(name)} at position {at}, but forward takes {self._listed()}"
                )
        return places

    def _check_type(self, listed: Listed) -> None:
        assert listed.element is not None
        at = self._places[listed.name]
        wanted = _TENSOR if self._in_a_dict else self._types[at].replace("List[", "").rstrip("]")
        if wanted == self._types[at] == _TENSOR or self._in_a_dict:
            fits = listed.element is not ElementType.BYTES
        else:
            fits = listed.element.dtype.kind in _SCALARS.get(wanted, "")
        if not fits:
            raise Cause.BAD_DTYPE.error(
                f"its config says that input {quoted(listed.name)} is {listed.element.name}, which cannot be passed as "
                f"the argument {self._arguments[at].name!r}, a {self._arguments[at].type.annotation_str}"
            )

    def _listed(self) -> str:
        return "(" + ", ".join(f"{each.name}: {each.type.annotation_str}" for each in self._arguments) + ")"

    def _needs_a_config(self) -> OdlaError:
        needed = [at for at, each in enumerate(self._arguments) if not _may_be_left_out(each)]
        entries = ", ".join(
            f'{{ name: "{"KEY" if self._in_a_dict else self._arguments[at].name}" '
            f"data_type: TYPE_{'STRING' if 'str]' in self._types[at] else 'FP32'} dims: [ -1 ] }}"
            for at in needed
        )
        return Cause.BAD_REQUEST.error(
            f"its forward takes {self._listed()}, and the file does not say of what types and shapes; list every input "
            f"in a config.pbtxt, with its own data_type and dims: input [ {entries} ]"
        )


def _without_optional(kind: Any) -> str:
    return str((kind.getElementType() if kind.kind() == "OptionalType" else kind).annotation_str)


def _may_be_left_out(argument: Any) -> bool:
    return bool(argument.has_default_value() or argument.type.kind() == "OptionalType")


def _as_type(name: str, tensor: Any, wanted: str) -> Any:
    if wanted == _TENSOR:
        return tensor
    if (depth := wanted.count("List[")) == 1:
        return tensor.reshape(-1).tolist()
    if depth == tensor.ndim:
        return tensor.tolist()
    if not depth and set(tensor.shape) == {1}:
        return tensor.item()
    raise Cause.BAD_SHAPE.error(f"input {name!r} has shape {list(tensor.shape)}, but the model takes it as a {wanted}")
