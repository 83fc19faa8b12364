"""Paged attention in plain torch, for any device. It gathers each sequence's keys and values from the pool."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tensorpier_server.backends.transformers.decoding.attention import Scoring
from tensorpier_server.backends.transformers.decoding.step import Integers, Step, upload

# Decodes are gathered together, padded to the longest. These bound a group's slots, so that the copy stays in the
# processor's cache, and its padding, at about what one more group would cost.
_GROUP_SLOTS = 2048
_GROUP_PADDING = 256
# Bounds the queries times keys of a part of a prompt, and so its mask and scores.
_MOST_PAIRS = 1 << 20


class _Group(NamedTuple):
    """Sequences with equally many queries."""

    rows: Tensor | slice  # of the packed row
    slots: Tensor  # [sequences x keys]
    mask: Tensor | None  # [sequences, 1, queries, keys], to add to the scores
    sequences: int


class PlainPlan:
    """A step's pieces in groups, each of which is one call of torch's attention."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.tokens, self.positions, self.slots = upload(np.stack([step.tokens, step.positions, step.slots]), device)
        self._step, self._device = step, device
        self._groups: dict[tuple[int, torch.dtype], list[_Group]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        kind = scoring.window, queries.dtype
        if (groups := self._groups.get(kind)) is None:
            groups = self._groups[kind] = [self._group(*each, *kind) for each in self._split(scoring.window)]
        if len(groups) == 1:
            return _attend(groups[0], queries, keys, values, scoring)
        result = queries.new_empty(*queries.shape[:2], values.shape[2])
        for group in groups:
            result[group.rows] = _attend(group, queries[group.rows], keys, values, scoring)
        return result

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


def _attend(group: _Group, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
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
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if group.mask is not None:
        scores += group.mask
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(1, heads, 1, 1).expand(*scores.shape[:3], 1)], 3)
    weights = scores.softmax(3)[..., :length].to(values.dtype).reshape(sequences, key_heads, -1, length)
    return (weights @ values).view(sequences, heads, -1, values.shape[3]).transpose(1, 2).reshape(tokens, heads, -1)
