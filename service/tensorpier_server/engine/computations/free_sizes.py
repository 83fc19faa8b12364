"""A stand-in for a free size, which notices when an op's rules decide something by it."""

import operator
from collections.abc import Callable
from typing import Any

# A comparison with this much or more is the check of a limit.
_LIMIT = 2**31 - 1


class FreeSize(int):
    """An integer that stands for any size, as does whatever is computed from it.

    A comparison that another size could have turned the other way is noted in `decisions`.
    """

    decisions: list[str]

    def __new__(cls, size: int, decisions: list[str]) -> "FreeSize":
        free = super().__new__(cls, size)
        free.decisions = decisions
        return free

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = int.__hash__


def _arithmetic(name: str) -> Callable[..., Any]:
    def compute(size: FreeSize, *others: object) -> Any:
        result = getattr(int, name)(size, *others)
        if type(result) is int and "mod" not in name:
            return FreeSize(result, size.decisions)
        size.decisions.append(name)
        return result

    return compute


def _comparison(name: str) -> Callable[[FreeSize, Any], Any]:
    def compare(size: FreeSize, other: Any) -> Any:
        value = int(size)
        if isinstance(other, FreeSize):
            settled, other = value == int(other), int(other)
        else:  # that a size is not zero is taken for granted
            settled = not isinstance(other, int) or other >= _LIMIT or other <= 0 < value
        if not settled:
            size.decisions.append(name)
        return getattr(operator, name)(value, other)

    return compare


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "divmod", "pow", "and", "lshift", "rshift"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(FreeSize, _method, _arithmetic(_method))
FreeSize.__neg__ = _arithmetic("__neg__")  # type: ignore[method-assign]
for _method in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(FreeSize, _method, _comparison(_method))
