"""Checks a program against one call's inputs, and says which graph to run."""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Shape, string_count
from tensorpier_server.backends.onnx.ops import rules
from tensorpier_server.backends.onnx.ops.inference import follow
from tensorpier_server.spec.onnx_programs import Node, Operand, Program, every_node, values_read
from tensorpier_server.spec.signature import FREE
from tensorpier_server.spec.tensors import result_too_large

# ONNX defines them by graphs whose attributes follow from sizes.
_NEED_FIXED_SIZES = ("CausalConvWithState",)
_BYTES_OF_A_STRING = 64


class Limits(NamedTuple):
    """The most bytes of a call's results, and of any one value."""

    results: int
    run_memory: int


class Checked(NamedTuple):
    """The leading nodes of a program that can run as one graph."""

    program: Program
    protos: Sequence[onnx.NodeProto]
    known: Mapping[str, Operand]
    declared: tuple[tuple[str, np.dtype[Any], Shape], ...]  # its inputs, as its session is to know them
    opsets: Mapping[str, int]
    known_bytes: int  # of all its values, as far as shapes tell
    knows_all_sizes: bool
    rest: bytes | None  # the pickled program of the other nodes


def check(program: Program, inputs: Mapping[str, Operand], longest_string: int, limits: Limits) -> Checked:
    """A graph ends before a node of another opset, and before one whose checks need results of that graph."""
    known = {name: Operand(array.dtype, array.shape, array) for name, array in program.constants.items()} | dict(inputs)
    protos, opsets, made = list[onnx.NodeProto](), dict[str, int](), dict[str, int | None]()
    for node in program.nodes:
        needed = {each.domain: each.opset for each in every_node([node])}
        if protos and (needed | opsets != opsets | needed or _must_wait(node, known, inputs)):
            break
        opsets |= needed
        protos.append(follow(node, known))
        for inner in every_node(each for body in node.bodies for each in body.nodes):
            if not all(known[name].is_definite for name in rules.shapes_needed(inner)):
                reason = "in a body, its inputs' shapes must be known; state those of the body's arguments"
                raise inner.blamed(Cause.BAD_SHAPE.error(reason))
        try:
            longest = longest_string + max(map(len, _strings_of(node)), default=0)
            made |= {name: _size(known[name], longest, limits) for name in node.outputs}
            if node.op == "StringSplit":  # every row is as long as the one with most parts
                _size(known[node.inputs[0]], longest * _BYTES_OF_A_STRING, limits)
            if (size := sum(made[name] or 0 for name in node.outputs if name in program.outputs)) > limits.results:
                raise result_too_large(str(size), limits.results)
        except OdlaError as error:
            raise node.blamed(error) from None
    if (size := sum(made.get(name) or 0 for name in program.outputs)) > limits.results:
        raise result_too_large(str(size), limits.results)
    head, tail = program.nodes[: len(protos)], program.nodes[len(protos) :]
    wanted = {*program.outputs, *values_read(tail)}
    outputs = tuple(name for name in made if name in wanted) or head[-1].outputs
    sizes = [*made.values(), *(_size(each, 0, None) for each in inputs.values())]
    knows_all = None not in sizes and not any(node.bodies for node in head)
    rest = pickle.dumps(program._replace(nodes=tail)) if tail else None
    exact = any(node.op in _NEED_FIXED_SIZES for node in every_node(head))
    declared = tuple(
        (name, each.dtype, each.shape or () if exact or each.values is not None else (FREE,) * len(each.shape or ()))
        for name in values_read(head)
        if (each := inputs.get(name))
    )
    return Checked(
        Program(head, program.constants, outputs),
        protos,
        known,
        declared,
        opsets,
        sum(filter(None, sizes)),
        knows_all,
        rest,
    )


def _must_wait(node: Node, known: Mapping[str, Operand], inputs: Mapping[str, Operand]) -> bool:
    # No allocator sees strings, so their lengths are checked before each node.
    strings = [name for name in node.inputs if name and known[name].dtype.hasobject]
    if any(name not in inputs for name in strings):
        return True
    needed: Iterable[str] = [name for each in every_node([node]) for name in rules.shapes_needed(each)]
    if strings or _strings_of(node) or node.attributes.get("to") == onnx.TensorProto.STRING:
        if any(known[name].values is None for name in rules.sizing(node) if name not in inputs):
            return True
        needed = filter(None, node.inputs)
    elif needed and node.bodies:
        needed = values_read([node])
    return not all(known[name].is_definite for name in needed)


def _strings_of(node: Node) -> list[str | bytes]:
    """Those that a classifier or an encoder may copy to its result."""
    values = node.attributes.values() if node.domain else ()
    items = (
        item
        for each in values
        for item in (each.flat if isinstance(each, np.ndarray) else each if isinstance(each, list) else [each])
    )
    return [item for item in items if isinstance(item, str | bytes)]


def _size(operand: Operand, longest_string: int, limits: Limits | None) -> int | None:
    if operand.shape is None or FREE in operand.shape:
        return None
    size = math.prod(operand.shape) * operand.dtype.itemsize
    if operand.dtype.hasobject:
        size += string_count("a result", operand.shape) * longest_string
    if limits is not None and size > limits.run_memory:
        raise Cause.TOO_LARGE.error(f"a result is {size} bytes, over the limit of {limits.run_memory} (run_memory)")
    return size
