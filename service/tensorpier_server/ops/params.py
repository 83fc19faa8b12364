"""An op's params, read by name or from its C struct.

They are declared once, as a frozen dataclass whose fields are annotated with their types:

    k: Annotated[int, Int32("How many to keep.", offset=0, minimum=-1)] = -1

A default of None means that the op works the value out. Rules that span several params go in `__post_init__`.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import numpy as np

from tensorpier.protocol.documents import OpParam
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.ops.param_types import ParamType, Series, shown

P = TypeVar("P")


@dataclass(frozen=True)
class Nested:
    """A struct within the struct, or a tuple of `count` of them. Its params are `name.field` or `name.0.field`."""

    declaration: type
    offset: int
    count: int | None = None
    stride: int = 0

    def members(self, name: str) -> list[tuple[str, int]]:
        if self.count is None:
            return [(f"{name}.", self.offset)]
        return [(f"{name}.{position}.", self.offset + position * self.stride) for position in range(self.count)]


@dataclass(frozen=True)
class NoParams:
    pass


class _Param(NamedTuple):
    kind: ParamType
    offset: int | None
    default: Any


class ParamLayout(Generic[P]):
    """With `zero_extends`, a struct that is cut short reads as if zero bytes followed; otherwise it is refused."""

    def __init__(self, declaration: type[P], *, struct_size: int = 0, zero_extends: bool = False) -> None:
        self.struct_size = struct_size
        self._declaration = declaration
        self._params = dict(_declared(declaration, "", 0))
        self._spellings = {alias: name for name, param in self._params.items() for alias in param.kind.aliases}
        self._spellings |= {name.lower(): name for name in self._params}
        self._groups = {name[:end] for name in self._params for end, letter in enumerate(name) if letter == "."}
        self._defaults = {
            name: self._convert(name, param.default)
            for name, param in self._params.items()
            if param.default is not MISSING
        }
        self._lengths = {
            name: param.kind.length
            for name, param in self._params.items()
            if isinstance(param.kind, Series) and param.kind.length
        }
        self._offsets = {name: param.offset for name, param in self._params.items() if param.offset is not None}
        ends = [at + struct.calcsize(f"<{self._params[name].kind.packing}") for name, at in self._offsets.items()]
        # The compiler's padding after the last field says nothing, so it may always be left off.
        self._shortest_struct = 0 if zero_extends else max(ends, default=0)

    def parse(self, named: Mapping[str, object], raw: bytes | None) -> P:
        given = {} if raw is None else self._unpack(raw)
        for name, value in self._flattened(named, ""):
            if name in given:
                reason = "is given twice" if raw is None or name not in self._offsets else _IN_THE_STRUCT
                raise Cause.BAD_REQUEST.error(f"param {name} {reason}")
            given[name] = value
        values = self._defaults | {name: self._convert(name, value) for name, value in given.items()}
        if len(values) < len(self._params):
            missing = ", ".join(name for name in self._params if name not in values)
            raise Cause.BAD_REQUEST.error(f"required params are missing: {missing}")
        for name, length in self._lengths.items():
            values[name] = _in_use(name, values[name], length, values[length])
            values[length] = len(values[name])
        parsed: P = _built(self._declaration, "", values) if self._groups else self._declaration(**values)
        return parsed

    def describe(self) -> list[OpParam]:
        return [_described(name, param) for name, param in self._params.items()]

    def _flattened(self, named: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
        """Under their declared names, whether they came dotted or nested, and in whatever letter case."""
        for key, value in named.items():
            written = f"{prefix}{key}"
            if name := self._spellings.get(written.lower()):
                yield name, value
            elif written.lower() in self._groups and isinstance(value, Mapping | list | tuple):
                yield from self._flattened(
                    value if isinstance(value, Mapping) else dict(enumerate(value)), f"{written}."
                )
            else:
                known = f"the params are {', '.join(self._params)}" if self._params else "this op has none"
                raise Cause.BAD_REQUEST.error(f"unknown param {quoted(written)}; {known}")

    def _unpack(self, raw: bytes) -> dict[str, object]:
        if not self._shortest_struct <= len(raw) <= self.struct_size:
            raise Cause.BAD_REQUEST.error(f"the param struct has {self.struct_size} bytes, but {len(raw)} came")
        whole = raw.ljust(self.struct_size, b"\0")
        return {name: self._params[name].kind.unpack(whole, at) for name, at in self._offsets.items()}

    def _convert(self, name: str, value: object) -> Any:
        kind, _, default = self._params[name]
        if value is None and default is None:
            return None
        converted = kind.convert(value)
        if converted is None:
            raise Cause.BAD_REQUEST.error(f"param {name} must be {kind.expected}, but {shown(value)} came")
        return converted


_IN_THE_STRUCT = "is in the struct, so it cannot also be given by name"


def _declared(declaration: type, prefix: str, base: int) -> Iterator[tuple[str, _Param]]:
    for field in fields(declaration):
        kind = get_args(field.type)[1]
        if isinstance(kind, Nested):
            for inner_prefix, offset in kind.members(prefix + field.name):
                yield from _declared(kind.declaration, inner_prefix, base + offset)
        else:
            yield prefix + field.name, _Param(kind, None if kind.offset is None else base + kind.offset, field.default)


def _built(declaration: type, prefix: str, values: Mapping[str, object]) -> Any:
    arguments: dict[str, object] = {}
    for field in fields(declaration):
        kind = get_args(field.type)[1]
        if isinstance(kind, Nested):
            members = tuple(_built(kind.declaration, inner, values) for inner, _ in kind.members(prefix + field.name))
            arguments[field.name] = members[0] if kind.count is None else members
        else:
            arguments[field.name] = values[prefix + field.name]
    return declaration(**arguments)


def _in_use(name: str, entries: Any, length_name: str, length: int | None) -> Any:
    if length is not None and not 0 <= length <= len(entries):
        raise Cause.BAD_REQUEST.error(
            f"param {length_name} must be from 0 to {len(entries)}, the length of {name}, but {length} came"
        )
    return entries[:length]


def _described(name: str, param: _Param) -> OpParam:
    described = param.kind.describe(name, required=param.default is MISSING)
    if param.offset is not None:
        described["offset"] = param.offset
    if param.default is not MISSING:
        # Enums become numbers, and tuples lists.
        described["default"] = np.asarray(param.default).tolist()
    return described
