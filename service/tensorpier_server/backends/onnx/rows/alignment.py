"""Where the batch axis goes when tensors are lined up against each other."""

from collections.abc import Hashable, Sequence

from tensorpier_server.backends.onnx.rows.sizes import ONE, Size, Symbols
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Mixes, Unproved

Labels = Sequence[Hashable]


def contract(symbols: Symbols, operands: Sequence[tuple[Value, Labels]], kept: Labels) -> Value:
    """The result of an einsum: axes with one label broadcast together, and labels not in `kept` are summed over."""
    sizes: dict[Hashable, list[Size]] = {}
    for value, labels in operands:
        for label, size in zip(labels, value.shape, strict=True):
            sizes.setdefault(label, []).append(size)
    batch_labels = {label for label, aligned in sizes.items() if any(size.rows for size in aligned)}
    if len(batch_labels) > 1:
        raise Mixes("pairs every row with every other")
    if not batch_labels <= set(kept):
        raise Mixes("sums over the batch axis")

    shape = tuple(
        _batch_size(sizes[label]) if label in batch_labels else symbols.broadcast(sizes[label]) for label in kept
    )
    laps = {value.laps for value, _ in operands if value.batched}
    if len(laps) > 1:
        raise Unproved("lines up tensors whose rows are in different orders")
    return Value(shape, laps.pop() if laps else ONE)


def broadcast(symbols: Symbols, *values: Value) -> Value:
    rank = max(value.rank for value in values)
    return contract(symbols, [(value, range(-value.rank, 0)) for value in values], range(-rank, 0))


def require_same_rows(*values: Value) -> None:
    """For ops that match axes one to one and do not broadcast."""
    layouts = {(value.batch_axis, value.laps, *(size for size in value.shape if size.rows)) for value in values}
    if len(layouts) > 1:
        raise Unproved("takes inputs whose rows do not line up")


def _batch_size(aligned: list[Size]) -> Size:
    size, *others = set(aligned) - {ONE}
    if others:
        raise Unproved("lines the batch axis up with an axis of another size")
    return size
