"""A computation as a client or a file describes it, and the checks that need nothing but its names."""

import contextlib
import heapq
from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter

import msgspec
from msgspec import Raw, Struct

from tensorpier.protocol.computations import FORMAT, unknown_format
from tensorpier.protocol.errors import Cause, OdlaError, quoted

MAX_STEPS = 1024
_MAX_DOCUMENT_BYTES = 1024 * 1024
_MAX_ARGUMENTS_OR_OUTPUTS = 1024
_LONGEST_NAME = 256
_STEPS_LISTED = 10


class Argument(Struct, forbid_unknown_fields=True):
    """An input of a computation. In `shape`, -1 or null is any size. Without a shape, the rank is free too."""

    name: str
    datatype: str
    shape: list[int | None] | None = None
    optional: bool = False


class Step(Struct, forbid_unknown_fields=True):
    """An `op`, with lists of the values that it reads and makes, or a `model`, with those values by its own names."""

    inputs: list[str] | dict[str, str]
    outputs: list[str] | dict[str, str]
    name: str = ""
    op: str | int | None = None
    params: Raw = msgspec.field(default_factory=Raw)
    param_struct: bytes | None = None
    model: str | None = None
    version: str | int = ""

    @property
    def reads(self) -> Collection[str]:
        return self.inputs.values() if isinstance(self.inputs, dict) else self.inputs

    @property
    def makes(self) -> Collection[str]:
        return self.outputs.values() if isinstance(self.outputs, dict) else self.outputs


class Computation(Struct, forbid_unknown_fields=True):
    """The JSON document. A value is an argument, a constant or a step's result, and `outputs` names each output's."""

    steps: list[Step]
    outputs: dict[str, str]
    arguments: list[Argument] = []
    format: int = FORMAT


class _Preview(Struct):
    """What is read of a document before the rest, which takes far longer."""

    format: int = FORMAT
    steps: Raw = Raw(b"[]")


def parse(text: bytes) -> Computation:
    if len(text) > _MAX_DOCUMENT_BYTES:
        raise Cause.TOO_LARGE.error(f"the computation is {len(text)} bytes of JSON; the limit is {_MAX_DOCUMENT_BYTES}")
    try:
        if (preview := msgspec.json.decode(text, type=_Preview)).format != FORMAT:
            raise unknown_format(preview.format)
        with contextlib.suppress(msgspec.ValidationError):  # the full decoding says better what is wrong
            _limit("steps", len(msgspec.json.decode(preview.steps, type=list[Raw])), MAX_STEPS)
        return msgspec.json.decode(text, type=Computation)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"the computation is malformed: {str(failure)[:300]}") from None


def in_step(name: str, error: OdlaError) -> OdlaError:
    return error.cause.error(f"step {name!r}: {error}")


def ordered_steps(document: Computation, constants: Iterable[str]) -> list[Step]:
    """Each after those that it reads from, and otherwise as listed. Each has a name of its own."""
    steps = document.steps
    _limit("steps", len(steps), MAX_STEPS)
    _limit("arguments or outputs", max(len(document.arguments), len(document.outputs)), _MAX_ARGUMENTS_OR_OUTPUTS)
    if not document.outputs:
        raise Cause.BAD_REQUEST.error("a computation needs at least one output")
    _name_steps(steps)
    makers: dict[str, int | None] = {}
    for value in (*(argument.name for argument in document.arguments), *constants):
        _define(makers, value, None)
    for position, step in enumerate(steps):
        try:
            _limit("inputs or outputs in this step", max(len(step.reads), len(step.makes)), _MAX_ARGUMENTS_OR_OUTPUTS)
            for value in step.makes:
                _define(makers, value, position)
        except OdlaError as error:
            raise in_step(step.name, error) from None
    for name, value in document.outputs.items():
        _require_name("an output", name)
        if value not in makers:
            raise Cause.BAD_REQUEST.error(f"output {name!r} {_undefined(value)}")
    sources = {}
    for position, step in enumerate(steps):
        if unknown := [value for value in step.reads if value not in makers]:
            raise in_step(step.name, Cause.BAD_REQUEST.error(f"an input {_undefined(unknown[0])}"))
        sources[position] = {maker for value in step.reads if (maker := makers[value]) is not None}
    try:
        return [steps[position] for position in _stable_order(sources)]
    except CycleError as cycle:
        names = [repr(steps[position].name) for position in cycle.args[1][:_STEPS_LISTED]]
        raise Cause.BAD_REQUEST.error(f"these steps feed one another in a cycle: {' -> '.join(names)}") from None


def _name_steps(steps: list[Step]) -> None:
    names = set()
    for number, step in enumerate(steps, 1):
        step.name = step.name or f"{str(step.op if step.model is None else step.model)[: _LONGEST_NAME // 2]}#{number}"
        _require_name(f"step {number}", step.name)
        if step.name in names:
            raise Cause.BAD_REQUEST.error(f"two steps are called {step.name!r}")
        names.add(step.name)


def _stable_order(sources: dict[int, set[int]]) -> Iterable[int]:
    sorter, ready = TopologicalSorter(sources), list[int]()
    sorter.prepare()
    while sorter:
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        yield (first := heapq.heappop(ready))
        sorter.done(first)


def _define(makers: dict[str, int | None], value: str, maker: int | None) -> None:
    _require_name("a value", value)
    if value in makers:
        raise Cause.BAD_REQUEST.error(f"the value {value!r} is defined twice")
    makers[value] = maker


def _undefined(value: str) -> str:
    return f"is the value {quoted(value)}, which is no argument, constant or result of a step"


def _require_name(what: str, name: str) -> None:
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise Cause.BAD_REQUEST.error(
            f"{quoted(name)} cannot name {what}: use 1 to {_LONGEST_NAME} printable characters"
        )


def _limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise Cause.TOO_LARGE.error(f"the computation has {count} {what}; the limit is {most}")
