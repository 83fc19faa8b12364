"""Writes recorded steps as one call of `onnx.Graph`. The server keeps a session for each body that it has seen."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from tensorpier._resident import Leased
from tensorpier._work import Input, Work
from tensorpier._xp.nodes import Constant, Node, Source, Step
from tensorpier.protocol.op_call import ONNX_PREFIX, OpCall, op_call
from tensorpier.protocol.residency import Residency

_OF_OPSET_26 = ("BitCast", "CumProd")
_BODIES_KEPT = 64
# Bounds on a body's JSON, which may be 64 KiB. An argument counts for more, as a call may have only 1,024.
_BODY_BYTES, _STEP_BYTES, _PARAM_BYTES, _NAME_BYTES, _ARGUMENT_BYTES, _CONSTANT_BYTES = 63_000, 76, 28, 8, 64, 150


def pieces(steps: Mapping[Node, Step]) -> Iterator[list[Node]]:
    """Cuts steps that are in order into runs that fit one call each. It gives at least one."""
    piece: list[Node] = []
    seen: set[Node | Constant] = set()
    size = 0
    for node, step in steps.items():
        if (size := size + _bytes(node, step, seen)) > _BODY_BYTES:
            yield piece
            piece, seen = [], set()
            size = _bytes(node, step, seen)
        piece.append(node)
    yield piece


def _bytes(node: Node, step: Step, seen: set[Node | Constant]) -> int:
    size = _STEP_BYTES + _NAME_BYTES * len(step.inputs) + (_PARAM_BYTES + 4 * node.ndim) * len(step.params)
    for each in step.inputs:
        key = source if type(source := each.source) is Constant else each
        if key not in seen:
            seen.add(key)
            size += _CONSTANT_BYTES + 24 * each.size if type(key) is Constant else _ARGUMENT_BYTES
    seen.add(node)
    return size


def work_for(sources: Mapping[Node, Source], outputs: Sequence[Node], keep: bool) -> Work:
    """`sources` has each node after its inputs. The body holds no argument's values, so a loop repeats it."""
    positions: dict[Node, int] = {}
    values: list[Any] = []
    constants: dict[Constant, int] = {}
    inputs: list[tuple[str, Input]] = []
    size = 0
    for node, source in sources.items():
        position = positions[node] = len(values)
        if isinstance(source, Step):
            values.append((source.op, tuple([positions[each] for each in source.inputs]), *source[2:]))
        elif isinstance(source, Constant):
            positions[node] = constants.setdefault(source, position)
            if positions[node] == position:
                values.append(source)
        else:
            values.append(None)
            inputs.append(("", source.id if isinstance(source, Leased) else source))
            size += 0 if isinstance(source, Leased) else source.nbytes
    call = _call(tuple(values), tuple(positions[node] for node in outputs))
    if keep:
        return Work("run_op", call.op, inputs, size, Residency.PERSISTENT.value, op=call)
    return Work("run_op", call.op, inputs, size, op=call, reply_size=sum(x.size * x.dtype.itemsize for x in outputs))


@lru_cache(_BODIES_KEPT)
def _call(values: tuple[Any, ...], outputs: tuple[int, ...]) -> OpCall:
    """A value is named by its position. It is None for an argument, a constant, or a step with inputs by position."""
    arguments: list[str] = []
    steps: list[dict[str, Any]] = []
    options = {}
    for position, value in enumerate(values):
        name = str(position)
        if value is None:
            arguments.append(name)
        elif type(value) is Constant:
            steps.append({"op": "onnx.Constant", "inputs": [], "params": {"value": value.array()}, "outputs": [name]})
        else:
            op, inputs, params, output, count = value
            made = [name if each == output else f"{name}.{each}" for each in range(count)]
            step = {"op": ONNX_PREFIX + op, "inputs": [*map(str, inputs)], "outputs": made}
            steps.append(step | {"params": dict(params)} if params else step)
            if op in _OF_OPSET_26:
                options["opset"] = 26
    body = {"arguments": arguments, "steps": steps, "outputs": [*map(str, outputs)]}
    return op_call("onnx.Graph", {"body": body}, options)
