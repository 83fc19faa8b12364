"""What a piece of our code refers to by name, so that nobody has to keep a list of it by hand."""

from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

_PACKAGE = "tensorpier_server.ops"


def reachable(root: object) -> list[object]:
    """The root, the globals that its code names, and so on through the functions and classes of the ops."""
    found: dict[int, object] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            pending.extend(_referents(value))
    return list(found.values())


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _referents(value: object) -> list[object]:
    match value:
        case FunctionType() if value.__module__.startswith(_PACKAGE):
            names = [name for code in code_within(value.__code__) for name in code.co_names]
            named = [value.__globals__[name] for name in names if name in value.__globals__]
            modules = [vars(each) for each in named if isinstance(each, ModuleType) and _PACKAGE in each.__name__]
            return named + [module[name] for module in modules for name in names if name in module]
        case type() if value.__module__.startswith(_PACKAGE):
            return [*value.__bases__, *vars(value).values()]
        case classmethod() | staticmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case dict():
            return list(value.values())
        case tuple() | list():
            return list(value)
    return []
