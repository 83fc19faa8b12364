"""Paged attention in plain torch, for any device.

It gathers each sequence's keys and values from the pool. FP32 decodes on a CPU read them where they lie, through
sparse products, in less than half the time.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tensorpier_server.backends.transformers.decoding.attention import Scoring
from tensorpier_server.backends.transformers.decoding.step import Integers, Step, upload

# Decodes go together, padded to the longest. These bound a group's slots, and so its working memory, and its padding,
# at about what one more group would cost.
_GROUP_SLOTS = 8192
_GROUP_PADDING = 256
# Bounds the queries times keys of a part of a prompt, and so its mask and scores.
_MOST_PAIRS = 1 << 20
# Bounds the heads times keys of a step's sparse products, whose indices are kept from layer to layer.
_MOST_SPARSE = 1 << 23

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


class _Group(NamedTuple):
    """Sequences with equally many queries."""

    rows: Tensor | slice  # of the packed row
    slots: Tensor  # [sequences x keys]
    mask: Tensor | None  # [sequences, 1, queries, keys], to add to the scores
    sequences: int
    pattern: Tensor | None = None  # sparse [sequences x heads, the pool's slots x key heads]: the scores to compute


class PlainPlan:
    """A step's pieces in groups, each of which is one call of torch's attention."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.tokens, self.positions, self.slots = upload(np.stack([step.tokens, step.positions, step.slots]), device)
        self._step, self._device = step, device
        self._groups: dict[tuple[object, ...], list[_Group]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        kind = scoring.window, queries.dtype, queries.shape[1], keys.shape[1]
        if (groups := self._groups.get(kind)) is None:
            groups = self._groups[kind] = list(self._arrange(scoring.window, queries.shape[1], keys))
        if len(groups) == 1:
            return _attend(groups[0], queries, keys, values, scoring)
        result = queries.new_empty(*queries.shape[:2], values.shape[2])
        for group in groups:
            result[group.rows] = _attend(group, queries[group.rows], keys, values, scoring)
        return result

    def _arrange(self, window: int, heads: int, keys: Tensor) -> Iterator[_Group]:
        room = _MOST_SPARSE if keys.is_cpu and keys.dtype == torch.float32 else 0
        for pieces, rows in self._split(window):
            group = self._group(pieces, rows, window, keys.dtype)
            if rows.shape[1] == 1 and (size := heads * len(group.slots)) <= room:
                group, room = group._replace(pattern=_pattern(group, heads, keys)), room - size
            yield group

    def _split(self, window: int) -> Iterator[tuple[Integers, Integers]]:
        """Each group's pieces, and its [pieces, queries] places in the packed row."""
        step = self._step
        seen = step.starts + step.counts
        if window:
            seen = np.minimum(seen, window + step.counts - 1)
        for piece in np.flatnonzero(step.counts > 1):
            rows, most = step.firsts[piece] + np.arange(step.counts[piece]), max(1, _MOST_PAIRS // seen[piece])
            for at in range(0, len(rows), most):
                yield np.array([piece]), rows[None, at : at + most]
        lengths = seen.tolist()
        groups: list[list[int]] = []
        longest = padding = 0
        for decode in sorted(np.flatnonzero(step.counts == 1).tolist(), key=lengths.__getitem__, reverse=True):
            padding += longest - lengths[decode]
            if not groups or padding > _GROUP_PADDING or (len(groups[-1]) + 1) * longest > _GROUP_SLOTS:
                groups.append([])
                longest, padding = lengths[decode], 0
            groups[-1].append(decode)
        for group in groups:
            pieces = np.sort(group)
            yield pieces, step.firsts[pieces, None]

    def _group(self, pieces: Integers, rows: Integers, window: int, dtype: torch.dtype) -> _Group:
        asking = self._step.positions[rows]
        last = asking[:, -1:]
        first = np.maximum(asking[:, :1] - window + 1, 0) if window else np.zeros_like(last)
        held = first + np.arange((last - first).max() + 1)
        # Padding repeats the sequence's own last slot: a weight of 0 would not hide a NaN in an unwritten one.
        slots = self._step.slots_of(pieces[:, None], np.minimum(held, last))
        hidden = held[:, None, :] > asking[:, :, None]
        if window:
            hidden |= held[:, None, :] <= asking[:, :, None] - window
        mask = None
        if hidden.any():
            mask = upload(np.where(hidden[:, None], np.float32(-np.inf), np.float32(0)), self._device).to(dtype)
        flat = rows.reshape(-1)
        in_a_run = flat[-1] - flat[0] + 1 == len(flat)
        places = slice(int(flat[0]), int(flat[-1]) + 1) if in_a_run else upload(flat, self._device)
        return _Group(places, upload(slots.reshape(-1), self._device), mask, len(pieces))


def _pattern(group: _Group, heads: int, keys: Tensor) -> Tensor:
    (slots, key_heads, _), length = keys.shape, len(group.slots) // group.sequences
    key_head = torch.arange(heads) // (heads // key_heads)
    columns = (group.slots.view(-1, 1, length) * key_heads + key_head[:, None]).view(-1)
    starts, shape = torch.arange(0, len(columns) + 1, length), (group.sequences * heads, slots * key_heads)
    # A row's columns are neither sorted nor distinct, which the product does not need.
    zeros = torch.zeros(len(columns), dtype=keys.dtype)
    return torch.sparse_csr_tensor(starts, columns, zeros, shape, check_invariants=False)


def _attend(group: _Group, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    if group.pattern is not None:
        return _attend_in_place(group.pattern, group.mask, queries, keys, values, scoring)
    (tokens, heads, width), key_heads, sequences = queries.shape, keys.shape[1], group.sequences
    keys = keys.index_select(0, group.slots).view(sequences, -1, key_heads, width).transpose(1, 2)
    values = values.index_select(0, group.slots).view(sequences, -1, key_heads, values.shape[2]).transpose(1, 2)
    if scoring.softcap or scoring.sinks is not None:
        return _attend_by_scores(group, queries, keys, values, scoring)
    if tokens == sequences:  # the heads that share keys stand for queries, so that the keys are read once
        queries = queries.view(sequences, key_heads, -1, width)
        result = scaled_dot_product_attention(queries, keys, values, group.mask, scale=scoring.scale)
        return result.reshape(tokens, heads, -1)
    queries = queries.transpose(0, 1)[None]
    result = scaled_dot_product_attention(queries, keys, values, group.mask, scale=scoring.scale, enable_gqa=True)
    return result[0].transpose(0, 1)


def _attend_by_scores(group: _Group, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """For what torch's fused attention lacks."""
    (tokens, heads, width), (sequences, key_heads, length, _) = queries.shape, keys.shape
    queries = queries.view(sequences, -1, heads, width).transpose(1, 2).reshape(sequences, key_heads, -1, width)
    scores = (queries @ keys.transpose(2, 3)).view(sequences, heads, -1, length).float() * scoring.scale
    weights = _weights(scores, group.mask, scoring).to(values.dtype).reshape(sequences, key_heads, -1, length)
    return (weights @ values).view(sequences, heads, -1, values.shape[3]).transpose(1, 2).reshape(tokens, heads, -1)


def _attend_in_place(
    pattern: Tensor, mask: Tensor | None, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
) -> Tensor:
    sequences, heads, _ = queries.shape
    scores = torch.sparse.sampled_addmm(pattern, queries.flatten(0, 1), keys.flatten(0, 1).T, alpha=scoring.scale)
    weights = _weights(scores.values().view(sequences, heads, 1, -1), mask, scoring).reshape(-1)
    bags = pattern.col_indices(), pattern.crow_indices()
    sums = torch.embedding_bag(values.flatten(0, 1), *bags, per_sample_weights=weights, include_last_offset=True)[0]
    return sums.view(sequences, heads, -1)


def _weights(scores: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """From scaled scores of [sequences, heads, queries, keys]."""
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if mask is not None:
        scores += mask
    if scoring.sinks is None:
        return scores.softmax(3)
    sinks = scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], 3).softmax(3)[..., :-1]
