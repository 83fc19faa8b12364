"""Finding an op by its name, its number, or a user op's sub-op number."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.op_call import OpCall
from tensorpier_server.common.plugin_sources import name_of
from tensorpier_server.ops import bmcpu, nn
from tensorpier_server.ops.op import Op
from tensorpier_server.ops.user.params import sub_op_in

_USER_SLOT = ("3", "user_defined")
_VALID_NAME = re.compile(r"(?!\d+$)[a-z0-9_-]+")
_LONGEST_NAME_COMPARED = 100


class Findable(Protocol):
    name: str
    number: int | None
    sub_op: int | None


T = TypeVar("T", bound=Findable)


class OpRegistry(Generic[T]):
    """`unavailable` holds, by name, why a user op that the operator named cannot be called."""

    def __init__(self, ops: Iterable[T], listing: str = "`tensorpier ops` and GET /v1/ops list them") -> None:
        self._listing = listing
        self.unavailable: dict[str, OdlaError] = {}
        self._by_name: dict[str, T] = {}
        self._by_number: dict[str, T] = {}
        self._by_sub_op: dict[int, T] = {}
        for op in ops:
            self.add(op)

    def __iter__(self) -> Iterator[T]:
        return (op for _, op in sorted(self._by_name.items()))

    def __len__(self) -> int:
        return len(self._by_name)

    def add(self, op: T) -> None:
        if twin := self._by_name.get(op.name) or self._by_number.get(str(op.number)):
            raise ValueError(f"ops {twin.name} and {op.name} have the same name or number")
        if op.sub_op is not None and (owner := self._by_sub_op.setdefault(op.sub_op, op)) is not op:
            raise Cause.LIBRARY_FAILED.error(f"op {owner.name} already has the sub-op number {op.sub_op}")
        self._by_name[op.name] = op
        if op.number is not None:
            self._by_number[str(op.number)] = op
        self.unavailable.pop(op.name, None)

    def expect(self, sources: Iterable[str]) -> None:
        """Reserves the names of these user ops, each of which must then be added or given up."""
        for source in sources:
            name = name_of(source)
            if not _VALID_NAME.fullmatch(name):
                raise Cause.BAD_REQUEST.error(f"user op {source} needs a name of letters, digits, '_' and '-'")
            if name in self._by_name or name in self.unavailable or name in _USER_SLOT:
                raise Cause.BAD_REQUEST.error(f"user op {source} would be called {name}, as another op already is")
            self.unavailable[name] = Cause.UNAVAILABLE.error(f"user op {name} is still loading")

    def give_up(self, source: str, reason: OdlaError) -> None:
        name = name_of(source)
        self.unavailable[name] = Cause.LIBRARY_FAILED.error(f"user op {name} could not be loaded: {reason}")
        self._by_name.pop(name, None)
        self._by_sub_op = {number: op for number, op in self._by_sub_op.items() if op.name != name}

    def resolve(self, call: OpCall) -> T:
        """As `find`, but op 3 stands for the user op whose number leads the params."""
        if call.op.lower() not in _USER_SLOT:
            return self.find(call.op)
        sub_op = sub_op_in(call.params, call.struct)
        if found := self._by_sub_op.get(sub_op):
            return found
        # A plug-in that would not import never told its number.
        for failure in sorted(self.unavailable.values(), key=lambda failure: not failure.retryable):
            raise failure.cause.error(f"no user op has the sub-op number {sub_op}, unless it is this one: {failure}")
        known = ", ".join(f"{op.name} ({number})" for number, op in sorted(self._by_sub_op.items())) or "none"
        raise Cause.UNKNOWN_OP.error(f"no user op has the sub-op number {sub_op}; the operator has loaded {known}")

    def get(self, name_or_number: str) -> T | None:
        key = name_or_number.lower()
        return self._by_name.get(key) or self._by_number.get(key)

    def find(self, name_or_number: str) -> T:
        """The op with this name, in any letter case, or with this decimal number."""
        if found := self.get(name_or_number):
            return found
        key = name_or_number.lower()
        if failure := self.unavailable.get(key):
            raise failure.cause.error(str(failure))
        if key in _USER_SLOT:
            raise Cause.UNKNOWN_OP.error("op 3 stands for every user op, and each has a schema under its own name")
        similar = difflib.get_close_matches(key[:_LONGEST_NAME_COMPARED], self._by_name)
        hint = f"did you mean {' or '.join(similar)}?" if similar else self._listing
        raise Cause.UNKNOWN_OP.error(f"unknown op {quoted(name_or_number)}; {hint}")


def bmcpu_ops() -> OpRegistry[Op]:
    return OpRegistry(map(Op, bmcpu.DEFINITIONS), "ops() lists those that run in-process, which device ops do not")


def builtin_ops() -> OpRegistry[Op]:
    return OpRegistry(map(Op, (*bmcpu.DEFINITIONS, *nn.DEFINITIONS)))
