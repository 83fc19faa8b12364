"""A static proof that a program treats each row of its inputs on its own. It follows rows only along axis 0."""

import enum
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.backends.torch.row_rules import check_op
from tensorpier_server.backends.verdicts import Mixes, RowProof, RowVerdict, Unproved

_READ_ONLY_THE_TYPE = ("_assert_tensor_metadata", "new_zeros", "new_ones", "new_full")


class _Kind(enum.Enum):
    SHARED = "the same whatever the rows are, and however many"
    ROWS = "a tensor whose row i depends only on row i of the inputs, or several such"
    COUNT = "a number that depends on how many rows there are"


class _Stopped(Exception):
    def __init__(self, node: Node, cause: Unproved) -> None:
        verdict = RowVerdict.MIXED if isinstance(cause, Mixes) else RowVerdict.UNKNOWN
        what = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
        self.proof = RowProof(verdict, f"node {node.name!r} ({what}) {cause}")


def prove_rows(interface: Interface) -> RowProof:
    batch = interface.sizes.batch
    if batch is None or not all(_is_rows(node.meta["val"], batch) for node in interface.inputs.values()):
        return RowProof(RowVerdict.UNKNOWN, "its inputs do not all have one free size on their first axis alone")
    given = dict.fromkeys(interface.fixed, _Kind.SHARED) | dict.fromkeys(interface.inputs.values(), _Kind.ROWS)
    try:
        results = _trace(interface.module, given, batch)
    except _Stopped as stop:
        return stop.proof
    for name, position in interface.outputs.items():
        if results[position] is not _Kind.ROWS:
            return RowProof(RowVerdict.UNKNOWN, f"output {name!r} has no batch axis")
    return RowProof(RowVerdict.INDEPENDENT)


def _trace(module: GraphModule, given: Mapping[Node, Any], batch: Any) -> list[Any]:
    kinds: dict[Any, Any] = dict(given)
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        if block := nodes.wrapped(node):
            body, operands = block
            kinds[node] = _trace(
                body, {inner: kinds.get(outer, _Kind.SHARED) for inner, outer in operands.items()}, batch
            )
        elif node.target is operator.getitem and isinstance(kinds[node.args[0]], list):
            kinds[node] = kinds[node.args[0]][node.args[1]]
        elif node.target is not operator.getitem or node.users:
            try:
                kinds[node] = _follow(node, kinds, batch)
            except Unproved as cause:
                raise _Stopped(node, cause) from None
    return [kinds.get(result, _Kind.SHARED) for result in nodes.results(module)]


def _follow(node: Node, kinds: Mapping[Node, _Kind], batch: Any) -> _Kind:
    name, value = nodes.aten_name(node), node.meta.get("val")
    if isinstance(node.target, HigherOrderOperator | OpOverload) and not name:
        raise Unproved("is not known to keep rows apart")
    if nodes.is_random(node) or nodes.depends_on_data(node):
        raise Unproved("is random, or has a size or a number that depends on values")
    rows = {source for source in node.all_input_nodes if kinds[source] is _Kind.ROWS}
    counts = {source for source in node.all_input_nodes if kinds[source] is _Kind.COUNT}
    if not counts and (not rows or name in _READ_ONLY_THE_TYPE):
        return _Kind.SHARED
    if name in ("sym_size", "sym_numel"):
        return _Kind.COUNT if batch in nodes.symbols_of(node) else _Kind.SHARED
    if not name and not rows:
        return _Kind.COUNT
    if name:
        check_op(node, rows, counts)
    elif node.target is not operator.getitem:
        raise Unproved("is not known to keep rows apart")
    # The members of a tuple are checked as they are taken out of it.
    if not isinstance(value, list | tuple) and not _is_rows(value, batch):
        raise Unproved("does not leave the rows on axis 0 alone")
    return _Kind.ROWS


def _is_rows(value: object, batch: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return False
    first, *rest = (size.node.expr if isinstance(size, torch.SymInt) else None for size in value.shape)
    return first == batch and not any(size is not None and batch in size.free_symbols for size in rest)
