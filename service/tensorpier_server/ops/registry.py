"""Finding an op by its name or its number."""

from collections.abc import Iterable, Iterator

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.ops import bmcpu
from tensorpier_server.ops.op import Op


class OpRegistry:
    def __init__(self, ops: Iterable[Op]) -> None:
        self._ops = sorted(ops, key=lambda op: op.name)
        self._by_key: dict[str, Op] = {}
        for op in self._ops:
            for key in [op.name.lower()] if op.number is None else [op.name.lower(), str(op.number)]:
                if self._by_key.setdefault(key, op) is not op:
                    raise ValueError(f"ops {self._by_key[key].name} and {op.name} are both called {key}")

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops)

    def find(self, name_or_number: str) -> Op:
        """The op with this name, in any letter case, or with this decimal number."""
        found = self._by_key.get(name_or_number.lower())
        if found is None:
            known = ", ".join(op.name if op.number is None else f"{op.name} ({op.number})" for op in self._ops)
            raise Cause.UNKNOWN_OP.error(f"unknown op {quoted(name_or_number)}; the ops are {known}")
        return found


def builtin_ops() -> OpRegistry:
    return OpRegistry(map(Op, bmcpu.DEFINITIONS))
