"""When an ATen op keeps rows apart, given that its result has them on axis 0 and on no other."""

from collections.abc import Iterable, Set
from typing import Any

import sympy
import torch
from torch.fx import Node

from tensorpier_server.backends.torch import nodes
from tensorpier_server.backends.verdicts import Mixes, Unproved

# Beside those that torch tags as pointwise.
_ELEMENTWISE = nodes.names(
    "alias clone contiguous detach to _to_copy type_as copy fill dropout feature_dropout relu relu6 gelu silu mish elu "
    "selu celu leaky_relu hardtanh hardswish hardsigmoid softplus log_sigmoid where masked_fill rsub floor_divide "
    "__and__ __or__ __xor__ __iand__ __ior__ zeros_like ones_like full_like expand expand_as"
)
_RESHAPES = nodes.names("view reshape _unsafe_view flatten unflatten view_as reshape_as")
_FILLS = nodes.names("zeros ones full new_zeros new_ones new_full")
# The one argument that may hold rows, and the least rank at which its axis 0 is not among those that the op works on.
_ONE_OPERAND = {
    **dict.fromkeys(nodes.names("linear group_norm native_group_norm"), ("input", 2)),
    **dict.fromkeys(nodes.names("layer_norm native_layer_norm rms_norm"), ("input", 2)),
    **dict.fromkeys(nodes.names("batch_norm _native_batch_norm_legit_no_training"), ("input", 2)),
    **dict.fromkeys(nodes.names("conv1d conv_transpose1d convolution"), ("input", 3)),
    **dict.fromkeys(nodes.names("conv2d conv_transpose2d upsample_nearest2d upsample_bilinear2d"), ("input", 4)),
    **dict.fromkeys(nodes.names("upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"), ("input", 4)),
    **dict.fromkeys(nodes.names("conv3d conv_transpose3d"), ("input", 5)),
    **dict.fromkeys(nodes.names("prelu mm max_pool1d avg_pool1d adaptive_avg_pool1d"), ("self", 2)),
    **dict.fromkeys(nodes.names("max_pool2d max_pool2d_with_indices avg_pool2d adaptive_max_pool2d"), ("self", 3)),
    **dict.fromkeys(nodes.names("adaptive_avg_pool2d _adaptive_avg_pool2d tril triu"), ("self", 3)),
    **dict.fromkeys(nodes.names("max_pool3d avg_pool3d adaptive_avg_pool3d pixel_shuffle"), ("self", 4)),
    "addmm": ("mat1", 2),
    "embedding": ("indices", 1),
}
_COMBINE_ALONG = nodes.names(
    "softmax _softmax log_softmax _log_softmax sum mean prod amax amin max min argmax argmin any all var std "
    "logsumexp linalg_vector_norm cumsum cumprod topk sort argsort flip roll glu"
)
_MOVE_ALONG = nodes.names(
    "cat concat stack unsqueeze squeeze select slice narrow split split_with_sizes chunk unbind transpose"
)
# Each element of the result is an element of `self`.
_COPIES = _RESHAPES | nodes.names("alias clone contiguous detach to _to_copy unsqueeze squeeze expand slice")
# The argument of which the op reads only the element type and the device.
_TYPE_ONLY = {
    "_assert_tensor_metadata": "a",
    "type_as": "other",
    "new_zeros": "self",
    "new_ones": "self",
    "new_full": "self",
}
# The axis of each operand that the op sums over.
_CONTRACTIONS = {
    "linear": {"input": -1, "weight": -1},
    "matmul": {"self": -1, "other": -2},
    "mm": {"self": -1, "mat2": -2},
    "bmm": {"self": -1, "mat2": -2},
    "addmm": {"mat1": -1, "mat2": -2},
    "scaled_dot_product_attention": {"value": -2},
}
_BATCH_NORMS = nodes.names("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
_SIZE_ARGUMENTS = ("size", "shape", "sizes", "repeats")
_TO_THE_END = 2**63 - 1


class Batch:
    """The number of rows, as the symbols that the export gave to the first axes of the inputs.

    With `Dim.DYNAMIC` each input may have a symbol of its own. They all stand for one number here, since a request is
    batched only if its inputs have equally many rows.
    """

    def __init__(self, symbols: Iterable[Any]) -> None:
        self._symbol = sympy.Symbol("batch", integer=True, positive=True)
        self._aliases = dict.fromkeys(symbols, self._symbol)
        self._multiples: dict[Any, Any] = {}

    @classmethod
    def of(cls, inputs: Iterable[Node]) -> "Batch | None":
        """None unless each input has a free size on axis 0 that no other axis depends on."""
        firsts = {node: _size(node, 0) if _rank(node) > 0 else None for node in inputs}
        if not firsts or not all(isinstance(first, sympy.Symbol) for first in firsts.values()):
            return None
        batch = cls(firsts.values())
        return batch if all(batch.entries_per_row(node) == 1 for node in firsts) else None

    def is_in(self, node: Node) -> bool:
        """Whether the node's shape, or its value as a number, depends on the number of rows."""
        return not self._aliases.keys().isdisjoint(nodes.symbols_of(node))

    def is_on(self, node: Node, axis: int) -> bool:
        return not self._aliases.keys().isdisjoint(_size(node, axis).free_symbols)

    def multiple(self, size: Any) -> Any:
        """The `k` for which `size` is always `k` times the number of rows, or None."""
        if size not in self._multiples:
            factor = (size.xreplace(self._aliases) / self._symbol).expand()
            exact = factor != 0 and factor.is_integer and not factor.has(self._symbol)
            self._multiples[size] = factor if exact else None
        return self._multiples[size]

    def entries_per_row(self, node: Node) -> Any:
        """How much of a tensor's axis 0 each row has. None unless that axis, and no other, grows with the rows."""
        if _rank(node) < 1 or any(self.is_on(node, axis) for axis in range(1, _rank(node))):
            return None
        return self.multiple(_size(node, 0))


class Call:
    """One node of the graph, with the questions that the proof asks of it.

    `rows` are operands that hold rows, `numbers` those made from `arange(batch)`, and `counts` numbers that depend on
    how many rows there are.
    """

    def __init__(self, node: Node, batch: Batch) -> None:
        self.node = node
        name = nodes.aten_name(node)
        self.name = name if name.endswith("__") else name.removesuffix("_")
        self.writes_in_place = bool(name) and node.target._schema.is_mutable  # type: ignore[union-attr]
        self._given = nodes.arguments(node) if name else {}
        self._batch = batch

    def reads(self, source: Node) -> bool:
        """Whether more than the element type of an operand matters."""
        return self.name not in _TYPE_ONLY or self._holding({source}) != {_TYPE_ONLY[self.name]}

    def depends_on_values(self, shared_symbols: Set[Any]) -> bool:
        """Whether it turns values into a size or a number. Those in `shared_symbols` do not come from the rows."""
        own = any(symbol.name.startswith(("u", "zuf")) for symbol in nodes.symbols_of(self.node) - shared_symbols)
        return own or nodes.has_tag(self.node, torch.Tag.data_dependent_output) or self.name in ("item", "is_nonzero")

    def check_mixing(self, from_rows: Set[Node]) -> None:
        """Raises Mixes if it combines the elements along any axis that grows with the rows, wherever that is."""
        holders, given = self._holding(from_rows), self._given
        if "input" in holders and self.name in _BATCH_NORMS and given.get("training"):
            raise Mixes("takes its statistics across the rows; export the model in eval mode")
        worked_on = [(key, axis) for key, axis in _CONTRACTIONS.get(self.name, {}).items() if key in holders]
        if self.name in _COMBINE_ALONG and "self" in holders and "other" not in given:
            worked_on = [("self", axis) for axis in self._axes() or range(_rank(given["self"]))]
        for key, axis in worked_on:
            rank = _rank(given[key])
            if rank > 0 and isinstance(axis, int) and self._batch.is_on(given[key], axis % rank):
                raise Mixes("works across the rows")

    def gives_row_numbers(self, rows: Set[Node], numbers: Set[Node]) -> bool:
        given = self._given
        if self._batch.entries_per_row(self.node) != 1 or self.node.meta["val"].dtype is not torch.int64:
            return False
        if self.name == "arange":
            is_batch = isinstance(given["end"], Node) and self._batch.multiple(_number(given["end"])) == 1
            return is_batch and given.get("start", 0) == 0 and given.get("step", 1) == 1 and not self.writes_in_place
        if rows or self.writes_in_place or self.name not in _COPIES or self._holding(numbers) != {"self"}:
            return False
        self.check(numbers, set(), set())
        return True

    def check(self, rows: Set[Node], numbers: Set[Node], counts: Set[Node]) -> None:
        """Raises Unproved unless the result holds rows, provided that its shape says so."""
        if self._holding(counts) - {*_SIZE_ARGUMENTS, *["N"] * (self.name == "native_group_norm")}:
            raise Unproved("uses the number of rows as a value")
        if numbers and not self._each_row_picks_itself(numbers):
            raise Unproved("uses a row's position in the batch as a value")
        if self._may_write_shared_memory() or not self._keeps_rows(rows | numbers, picks_itself=bool(numbers)):
            raise Unproved("is not known to keep rows apart")

    def _holding(self, operands: Set[Node]) -> set[str]:
        """The names of the arguments that are, or contain, any of `operands`."""
        return {key for key, value in self._given.items() if operands & set(nodes.nodes_in(value))}

    def _axes(self) -> list[Any]:
        axes = [self._given[key] for key in ("dim", "dims", "dim0", "dim1") if self._given.get(key) is not None]
        return [axis for each in axes for axis in (each if isinstance(each, list | tuple) else [each])]

    def _each_row_picks_itself(self, numbers: Set[Node]) -> bool:
        """As in `mask[arange(batch)[:, None], columns]`."""
        if self.name != "index" or self._holding(numbers) != {"indices"}:
            return False
        first, *others = self._given["indices"]
        return first in numbers and numbers.isdisjoint(others) and self._batch.entries_per_row(self._given["self"]) == 1

    def _may_write_shared_memory(self) -> bool:
        """The rows of an expanded tensor all lie in one place."""
        if not self.writes_in_place:
            return False
        value = self.node.meta.get("val")
        return "out" in self._given or not isinstance(value, torch.Tensor) or "0" in map(str, value.stride()[:1])

    def _lined_up(self, operands: Iterable[Node], rows: Set[Node], rank: int) -> bool:
        """Whether, broadcast to `rank`, each operand has either the result's rows on axis 0 or one entry for all."""
        entries = self._batch.entries_per_row(self.node)
        return all(
            _rank(operand) == rank and entries in (None, self._batch.entries_per_row(operand))
            if operand in rows
            else _rank(operand) < rank or not rank or _size(operand, 0) == 1
            for operand in operands
        )

    def _keeps_rows(self, rows: Set[Node], *, picks_itself: bool) -> bool:
        node, name, given, holders = self.node, self.name, self._given, self._holding(rows)
        ranks = {_rank(operand) for operand in rows}
        operands = [source for source in node.all_input_nodes if self.reads(source)]
        extreme_of_two = name in ("max", "min") and "other" in given
        if name in _ELEMENTWISE or extreme_of_two or nodes.has_tag(node, torch.Tag.pointwise):
            return self._lined_up(operands, rows, _rank(node))
        if name in _RESHAPES or name in _FILLS:
            return name in _FILLS or ("dtype" not in given and "self" in holders)
        if name in _ONE_OPERAND:
            operand, least_rank = _ONE_OPERAND[name]
            first = next(iter(given))  # Some overloads call it `self`, and others `input`.
            return holders == {first if operand in ("self", "input") else operand} and min(ranks) >= least_rank
        if name in ("matmul", "bmm", "scaled_dot_product_attention"):
            # Axis 0 is a batch axis of all that hold rows, or else the rows of the left matrix.
            stacked = _rank(node) >= 3 and min(map(_rank, nodes.nodes_in(node.args[:2]))) >= 2
            stacked = stacked and self._lined_up(operands, rows, _rank(node))
            stacked = stacked and not (given.get("enable_gqa") and _rank(node) == 3)
            return stacked or (name == "matmul" and holders == {"self"} and min(ranks) >= 2 >= _rank(given["other"]))
        if name == "index":
            return self._index_keeps_rows(rows, picks_itself=picks_itself)
        if name in ("gather", "index_select"):
            on_axis_0 = given["dim"] % max(_rank(given["self"]), 1) == 0
            if on_axis_0 or name == "index_select":
                return holders == {"index" if on_axis_0 else "self"}
            # Off the gathered axis, an index reads `self` at its own position.
            return holders == {"self", "index"} and self._lined_up(rows, rows, _rank(node))
        if name == "repeat":
            if rows:
                return ranks == {_rank(node)} and given["repeats"][0] == 1
            # A shared tensor becomes rows if each row gets whole copies of it.
            return self._batch.multiple(_number(given["repeats"][0])) is not None
        return holders in ({"self"}, {"tensors"}) and len(ranks) == 1 and self._spares_axis_0(*ranks)

    def _index_keeps_rows(self, rows: Set[Node], *, picks_itself: bool) -> bool:
        source, listed = self._given["self"], self._given["indices"]
        indices = nodes.nodes_in(listed)
        if not all(index.meta["val"].dtype in (torch.int64, torch.int32) for index in indices):
            return False  # A mask gives a list of whatever qualifies.
        if rows.isdisjoint(indices):
            return listed[0] is None
        # The indices broadcast together, and their axes come first in the result.
        reads_own_row = picks_itself if source in rows else not picks_itself
        return reads_own_row and listed[0] is not None and self._lined_up(indices, rows, max(map(_rank, indices)))

    def _spares_axis_0(self, rank: int) -> bool:
        name, given = self.name, self._given
        if name in ("pad", "constant_pad_nd"):
            return len(given["pad"]) < 2 * rank
        if name not in _COMBINE_ALONG | _MOVE_ALONG:
            return False
        if name == "slice" and not given["start"] and given["step"] == 1 and given["end"] in (None, _TO_THE_END):
            return True
        axes = self._axes()
        rank += name in ("stack", "unsqueeze")
        return bool(axes) and all(isinstance(axis, int) and axis % rank for axis in axes)


def _rank(node: Node) -> int:
    value = node.meta.get("val")
    return value.ndim if isinstance(value, torch.Tensor) else -1


def _size(node: Node, axis: int) -> Any:
    return _number(node.meta["val"].shape[axis])


def _number(number: Any) -> Any:
    """A size or an argument as a sympy expression."""
    value = number.meta["val"] if isinstance(number, Node) else number
    return (
        value.node.expr
        if isinstance(value, torch.SymInt)
        else sympy.Integer(value)
        if isinstance(value, int)
        else sympy.nan
    )
