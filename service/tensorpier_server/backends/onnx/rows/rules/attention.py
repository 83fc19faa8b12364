"""Fused transformer layers on `[samples, tokens, ...]`: ONNX's own, and those that ONNX Runtime's optimizer writes."""

from dataclasses import replace

from tensorpier_server.backends.onnx.rows.alignment import require_same_rows
from tensorpier_server.backends.onnx.rows.rules.elementwise import unary
from tensorpier_server.backends.onnx.rows.sizes import ONE, Size
from tensorpier_server.backends.onnx.rows.step import Rule, Step
from tensorpier_server.backends.onnx.rows.values import Value
from tensorpier_server.backends.verdicts import Unproved


def _samples(step: Step, *others: int) -> Value:
    """Input 0. Those of `others` that are present have one entry on axis 0 for each of its samples."""
    source = step.tensor(0)
    source.forbid_batch_on(range(1, source.rank), "works along")
    require_same_rows(source, *(step.tensor(index) for index in others if step.has(index)))
    return source


def _check_broadcast(step: Step, index: int, full_rank: int) -> None:
    """An input that has an entry for each sample on axis 0, or else one for all of them."""
    if not step.has(index) or not step.tensor(0).batched:
        return
    value = step.tensor(index)
    if value.batched and value.rank == full_rank:
        require_same_rows(step.tensor(0), value)
    elif value.batched or not (value.rank <= full_rank - 2 or value.shape[0] == ONE):
        raise Unproved("takes inputs whose rows do not line up")


def _check_lengths(step: Step, mask: int, keys: Size) -> None:
    """A mask of rank 1 holds lengths, from which CUDA kernels compute offsets into the whole batch."""
    if step.has(mask) and step.tensor(mask).rank == 1 and step.tensor(mask).bound != step.symbols.add(keys, ONE):
        raise Unproved("takes lengths that may reach other rows, where a mask of rank 2 would not")


def _forbid_cache(step: Step, first: int) -> None:
    if any(map(step.has, range(first, step.input_count))):
        raise Unproved("keeps a cache of keys and values")


def _projecting_attention(step: Step) -> Value:
    quantized = step.op == "QAttention"
    mask, past = (5, 8) if quantized else (3, 4)
    source = _samples(step, mask)
    if step.has(past) or (not quantized and step.has(6)):
        raise Unproved("keeps a cache of keys and values")
    _check_lengths(step, mask, source.shape[1])
    if not quantized:
        _check_broadcast(step, 5, full_rank=4)
    widths = step.attribute("qkv_hidden_sizes")
    width = Size(widths[2]) if widths else step.shared(1).shape[1].over(Size(3))
    return source.resized({2: width or step.symbols.fresh()})


def _multi_head_attention(step: Step) -> Value:
    query = _samples(step, 1, 2, 4)
    _forbid_cache(step, 6)
    _check_broadcast(step, 5, full_rank=4)
    separate = step.has(2) and step.tensor(2).rank == 3
    _check_lengths(step, 4, step.tensor(2).shape[1] if separate else step.symbols.fresh())
    return query.with_shape((*query.shape[:2], step.tensor(2).shape[2] if separate else step.symbols.fresh()))


def _standard_attention(step: Step) -> Value:
    query, values = _samples(step, 1, 2), step.tensor(2)
    _forbid_cache(step, 4)
    _check_broadcast(step, 3, full_rank=4)
    if query.rank == 4:
        return query.resized({3: values.shape[3]})
    width = (values.shape[2] * Size(step.attribute("q_num_heads"))).over(Size(step.attribute("kv_num_heads")))
    return query.resized({2: width or step.symbols.fresh()})


def _standard_rotation(step: Step) -> Value:
    # Without positions, the tables of angles have an entry for each sample.
    _samples(step, *([3] if step.has(3) else [1, 2]))
    return unary(step)


def _rotation(step: Step) -> Value:
    _samples(step, 1)
    if step.attribute("is_packed_batching") or step.tensor(1).rank != 2:
        raise Unproved("does not take a position for each token")
    return unary(step)


def _embed(step: Step) -> list[Value | None]:
    tokens = _samples(step, 1, 7)
    if step.op == "EmbedLayerNormalization":
        _check_broadcast(step, 8, full_rank=2)
    samples, length = tokens.shape
    embedded = tokens.with_shape((samples, length, step.shared(2).shape[1]))
    if step.attribute("mask_index_type", 1) != 1:
        return [embedded, None, embedded]
    return [embedded, replace(tokens.with_shape([samples]), bound=step.symbols.add(length, ONE)), embedded]


RULES: dict[str, Rule] = {"Attention": _standard_attention, "RotaryEmbedding": _standard_rotation}
MICROSOFT_RULES: dict[str, Rule] = {
    "Attention": _projecting_attention,
    "EmbedLayerNormalization": _embed,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _projecting_attention,
    "QEmbedLayerNormalization": _embed,
    "RotaryEmbedding": _rotation,
}
