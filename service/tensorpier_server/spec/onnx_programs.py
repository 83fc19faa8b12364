"""ONNX operators as plain data, from the engine, which checks their form, to a worker, which gives them to ONNX."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.spec.signature import FREE

# The keys of the two runners: one runs programs, and one infers their results' types and shapes.
RUNS, INFERENCE = "onnx ops", "onnx inference"
_SMALL_BYTES = 512


class Operand(NamedTuple):
    """What is known of a tensor before a run."""

    dtype: np.dtype[Any]
    shape: Shape | None  # None where even the rank is free
    values: Array | None = None

    @property
    def is_definite(self) -> bool:
        return self.shape is not None and FREE not in self.shape


class Node(NamedTuple):
    """One use of an operator. An absent input is an empty name."""

    step: str  # what errors call it; empty for an op that is called alone
    op: str
    domain: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # numbers, strings, lists of those, arrays and bodies

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    def blamed(self, error: OdlaError) -> OdlaError:
        step = f"step {self.step!r}: " if self.step else ""
        return type(error)(error.cause, f"{step}onnx.{self.op}: {error}")


class Body(NamedTuple):
    """A graph attribute. It reads nothing but its arguments and the values of the bodies and node around it."""

    arguments: Mapping[str, Operand]
    nodes: Sequence[Node]
    outputs: Sequence[str]


class Program(NamedTuple):
    """Nodes in the order in which they run. Its inputs are the values that it neither makes nor holds."""

    nodes: Sequence[Node]
    constants: Mapping[str, Array]
    outputs: tuple[str, ...]


class ProgramRun(NamedTuple):
    """The params of a job that runs a program."""

    tenant: int  # no session serves two, as a hit shows in timing
    pickled: bytes


class ProgramQuery(NamedTuple):
    """The params of a job that infers types and shapes. Its one result is the pickled `Operand` of each output."""

    nodes: Sequence[Node]
    inputs: Mapping[str, Operand]
    outputs: Sequence[str]


def is_small(constant: Array) -> bool:
    """Whether a computation's constant is part of a program, which each of its jobs carries, and not an input."""
    return constant.nbytes <= _SMALL_BYTES and not constant.dtype.hasobject


def every_node(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from every_node(body.nodes)


def values_read(nodes: Iterable[Node]) -> list[str]:
    """Those that come from outside these nodes, in order."""
    nodes = list(every_node(nodes))
    own = {name for node in nodes for name in node.outputs}
    own.update(name for node in nodes for body in node.bodies for name in body.arguments)
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in own))
