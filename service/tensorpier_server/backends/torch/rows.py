"""A static proof that a program treats each row of its inputs on its own. It follows rows only along axis 0."""

import enum
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.backends.torch.row_rules import Batch, Call
from tensorpier_server.backends.verdicts import Mixes, RowProof, Unproved
from tensorpier_server.spec.description import RowVerdict

_READ_ONLY_A_SIZE = ("sym_size", "sym_numel")
_KEEP_EVERY_AXIS = ("permute", "transpose", "clone", "contiguous")


class _Kind(enum.Enum):
    SHARED = "the same whatever the rows are, and however many"
    ROWS = "a tensor, or several, whose axis 0 has an equal block for each row, which depends on that row alone"
    TRANSPOSED = "rows whose axis has been moved away from axis 0; they can only be moved back"
    ROW_NUMBERS = "a tensor made from arange(batch): all elements at index i of axis 0 are i"
    COUNT = "a number that depends on how many rows there are"
    LOST = "comes from the rows' values, through a node that the proof could not follow"
    UNKNOWN = "comes through such a node, but not from the rows' values"


# A tensor in which rows are mixed is known by the finding. The results of a block are a list.
_Known: TypeAlias = "_Kind | RowProof | list[_Known]"


def prove_rows(interface: Interface) -> RowProof:
    """Whether requests to a program may be batched along axis 0."""
    batch = Batch.of(interface.inputs.values())
    if batch is None:
        return RowProof(RowVerdict.UNKNOWN, "its inputs do not all have one free size on their first axis alone")
    trace = _Trace(batch)
    given = dict.fromkeys(interface.fixed, _Kind.SHARED) | dict.fromkeys(interface.inputs.values(), _Kind.ROWS)
    results = trace.follow(interface.module, given)
    for found in (*trace.mixed_in_place, *(results[position] for position in interface.outputs.values())):
        if isinstance(found, RowProof):
            return found
    if trace.first_refusal:
        return RowProof(RowVerdict.UNKNOWN, trace.first_refusal)
    outputs = nodes.results(interface.module)
    for name, position in interface.outputs.items():
        if results[position] is _Kind.ROW_NUMBERS:
            return RowProof(RowVerdict.UNKNOWN, f"output {name!r} depends on a row's position in the batch")
        if results[position] is not _Kind.ROWS:
            return RowProof(RowVerdict.UNKNOWN, f"output {name!r} has no rows on axis 0")
        if batch.entries_per_row(outputs[position]) != 1:
            return RowProof(RowVerdict.UNKNOWN, f"output {name!r} has the batch folded with another axis")
    return RowProof(RowVerdict.INDEPENDENT)


class _Trace:
    """Finds the kind of each node. It goes on past a refusal, since a later node may certainly mix rows."""

    def __init__(self, batch: Batch) -> None:
        self.first_refusal = ""
        self.mixed_in_place: list[RowProof] = []  # these may reach an output through a view
        self._batch = batch
        self._shared_symbols: set[Any] = set()

    def follow(self, module: GraphModule, given: Mapping[Node, _Known]) -> list[_Known]:
        known: dict[Any, _Known] = dict(given)
        for node in module.graph.nodes:
            if node.op != "call_function":
                continue
            if block := nodes.wrapped(node):
                body, operands = block
                inputs = {inner: known.get(outer, _Kind.SHARED) for inner, outer in operands.items()}
                known[node] = self.follow(body, inputs)
            elif node.target is operator.getitem and isinstance(members := known[node.args[0]], list):
                known[node] = members[node.args[1]]
            elif node.target is not operator.getitem or node.users:
                known[node] = self._visit(node, {each: known.get(each, _Kind.SHARED) for each in node.all_input_nodes})
        return [known.get(result, _Kind.SHARED) for result in nodes.results(module)]

    def _visit(self, node: Node, sources: dict[Node, _Known]) -> _Known:
        if nodes.aten_name(node) in _READ_ONLY_A_SIZE:
            return _Kind.COUNT if self._batch.is_in(node) else _Kind.SHARED
        call = Call(node, self._batch)
        read = {source: kind for source, kind in sources.items() if call.reads(source)}
        from_rows = {source for source, kind in read.items() if kind in (_Kind.ROWS, _Kind.TRANSPOSED, _Kind.LOST)}
        mixed = next((kind for kind in read.values() if isinstance(kind, RowProof)), None)
        if mixed is None:
            try:
                call.check_mixing(from_rows)
                return self._kind(call, read)
            except Unproved as cause:
                what = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", "")
                reason = f"node {node.name!r} ({what}) {cause}"
                self.first_refusal = self.first_refusal or reason
                if not isinstance(cause, Mixes):
                    return _Kind.LOST if from_rows else _Kind.UNKNOWN
                mixed = RowProof(RowVerdict.MIXED, reason)
        if call.writes_in_place:
            self.mixed_in_place.append(mixed)
        return mixed

    def _kind(self, call: Call, read: dict[Node, _Known]) -> _Kind:
        node = call.node
        moves_axes = call.name in _KEEP_EVERY_AXIS and not call.writes_in_place
        if moves_axes and list(read.values()) in ([_Kind.ROWS], [_Kind.TRANSPOSED]):
            return _Kind.TRANSPOSED if self._batch.entries_per_row(node) is None else _Kind.ROWS
        rows, numbers, counts, shared = (
            {source for source, known in read.items() if known is kind}
            for kind in (_Kind.ROWS, _Kind.ROW_NUMBERS, _Kind.COUNT, _Kind.SHARED)
        )
        is_foreign = isinstance(node.target, HigherOrderOperator | OpOverload) and not call.name
        if _Kind.TRANSPOSED in read.values():
            raise Unproved("takes rows that are not on axis 0")
        if is_foreign or read.keys() - rows - numbers - counts - shared:
            raise Unproved("is not known to keep rows apart")
        if nodes.is_random(node):
            raise Unproved("is random")
        if shared == read.keys():
            self._shared_symbols |= nodes.symbols_of(node)
            return _Kind.SHARED
        if call.depends_on_values(self._shared_symbols):
            raise Unproved("has a size or a number that depends on values")
        if not call.name:
            if not rows and not numbers:
                return _Kind.COUNT
            if node.target is not operator.getitem or numbers:
                raise Unproved("is not known to keep rows apart")
        elif call.gives_row_numbers(rows, numbers):
            return _Kind.ROW_NUMBERS
        else:
            call.check(rows, numbers, counts)
        # The members of a tuple are checked as they are taken out of it.
        if not isinstance(node.meta.get("val"), list | tuple) and self._batch.entries_per_row(node) is None:
            raise Unproved("does not leave the rows on axis 0 alone")
        return _Kind.ROWS
