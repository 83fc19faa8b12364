"""Chooses each sequence's next token on the device, for all rows at once and without waiting for it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorpier_server.backends.transformers.decoding.step import upload
from tensorpier_server.spec.text import (
    GRAMMAR_FAILED,
    LIKELY_LOGPROBS,
    LIKELY_TOKENS,
    NOT_FINITE,
    SAMPLED,
    Piece,
    Sampling,
)

# Temperatures, biases and penalised logits are held within this and its inverse, so that none gives a NaN.
_HUGE = 1e30
_LARGEST_PARTIAL_SORT = 1024
# Weights are summed as integers with this unit. A parallel sum of floats can rise across a weight of 0, and would
# then let a forbidden token be drawn.
_UNIT = 2.0**40


class _Row(NamedTuple):
    number: int
    piece: Piece
    sampling: Sampling


def sample(logits: Tensor, pieces: Sequence[Piece], allowed: Mapping[int, bytes | None]) -> dict[str, Tensor]:
    """The runner's outputs, from a row of logits for each piece.

    `allowed` has a bit for each token, for the rows with a grammar, or None where the grammar has failed.
    """
    rows = [_Row(number, piece, piece.sampling) for number, piece in enumerate(pieces) if piece.sampling is not None]
    best, tokens = _best(logits)
    finite = best.isfinite()  # NaN spreads to the maximum, and a logit of -inf only rules its token out
    scores = logits
    if changed := [row for row in rows if row.sampling.needs_history or row.sampling.logit_bias]:
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        _add_biases(scores, changed)
        _penalize(scores, changed)
        _forbid(scores, {number: bits for number, bits in allowed.items() if bits is not None})
        best, tokens = _best(scores)
        finite &= best.isfinite()
    if drawn := [row for row in rows if row.sampling.temperature > 0 and row.sampling.top_k != 1]:
        if len(drawn) == len(rows):
            tokens = _draw(scores.float() - best[:, None], drawn)
        else:
            numbers = _column([row.number for row in drawn], np.int64, logits)[:, 0]
            tokens.index_copy_(0, numbers, _draw(scores[numbers].float() - best[numbers, None], drawn))
    outputs = {SAMPLED: torch.where(finite, tokens, NOT_FINITE).int()}
    if failed := [number for number, bits in allowed.items() if bits is None]:
        outputs[SAMPLED].index_fill_(0, _column(failed, np.int64, logits)[:, 0], GRAMMAR_FAILED)
    if asked := [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        likely = torch.cat([tokens[:, None], logprobs.topk(min(max(asked), logits.shape[1])).indices], 1)
        outputs |= {LIKELY_TOKENS: likely.int(), LIKELY_LOGPROBS: logprobs.gather(1, likely)}
    return outputs


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score, or a NaN if it has one, and the first token with that score."""
    if scores.is_cpu and scores.dtype == torch.float32:  # numpy uses vector instructions, and torch does not
        tokens = torch.from_numpy(scores.numpy().argmax(1))
        return scores.gather(1, tokens[:, None])[:, 0], tokens
    return scores.max(1)


def _add_biases(scores: Tensor, rows: Sequence[_Row]) -> None:
    width = scores.shape[1]
    biases = {
        row.number * width + token: bias
        for row in rows
        for token, bias in row.sampling.logit_bias.items()
        if 0 <= token < width
    }
    if biases:
        amounts = np.clip(list(biases.values()), -_HUGE, _HUGE).astype(np.float32)
        scores.view(-1).index_add_(0, upload(np.array(list(biases)), scores.device), upload(amounts, scores.device))


def _penalize(scores: Tensor, rows: Sequence[_Row]) -> None:
    """Touches only the tokens that have occurred."""
    width, places, terms = scores.shape[1], [], []
    for number, piece, sampling in rows:
        if sampling.repetition_penalty == 1 and not sampling.presence_penalty and not sampling.frequency_penalty:
            continue
        history = np.frombuffer(piece.history, np.int32)
        seen, which = np.unique(history, return_inverse=True)
        generated = np.bincount(which[piece.prompt_length :], minlength=len(seen))
        amounts = sampling.frequency_penalty * generated + sampling.presence_penalty * (generated > 0)
        factors = np.full(len(seen), max(sampling.repetition_penalty, 1 / _HUGE))
        scored = seen < width  # a model may read tokens that it cannot write
        places.append(number * width + seen[scored].astype(np.int64))
        terms.append(np.stack([factors, amounts])[:, scored])
    if places:
        where = upload(np.concatenate(places), scores.device)
        factor, amount = upload(np.concatenate(terms, 1).clip(-_HUGE, _HUGE).astype(np.float32), scores.device)
        old = scores.view(-1)[where]
        new = (torch.where(old < 0, old * factor, old / factor) - amount).clamp(-_HUGE, _HUGE)
        scores.view(-1).index_copy_(0, where, torch.where(old.isfinite(), new, old))


def _forbid(scores: Tensor, allowed: Mapping[int, bytes]) -> None:
    if allowed:
        bits = upload(np.stack([np.frombuffer(each, np.uint8) for each in allowed.values()]), scores.device)
        each_bit = upload(1 << np.arange(8, dtype=np.uint8), scores.device)
        forbidden = (bits[:, :, None] & each_bit).flatten(1)[:, : scores.shape[1]] == 0
        numbers = _column(list(allowed), np.int64, scores)[:, 0]
        scores.index_copy_(0, numbers, scores[numbers].masked_fill_(forbidden, -torch.inf))


def _draw(scores: Tensor, rows: Sequence[_Row]) -> Tensor:
    """Inverts each row's distribution, in the vocabulary's order. Each row's highest score is 0."""
    width = scores.shape[1]
    temperatures = _column(np.clip([row.sampling.temperature for row in rows], 1 / _HUGE, _HUGE), np.float32, scores)
    weights = (scores / temperatures).exp_()
    counts = np.array([min(row.sampling.top_k or width, width) for row in rows])
    shares = np.array([row.sampling.top_p for row in rows])
    limited, few = (counts < width) | (shares < 1), counts <= _LARGEST_PARTIAL_SORT
    if limited.any():
        floors = torch.full_like(temperatures, -torch.inf)
        for group in filter(np.any, (limited & few, limited & ~few)):
            numbers = upload(np.flatnonzero(group), scores.device)
            ranked = _highest(scores if group.all() else scores[numbers], int(counts[group].max()))
            floors.index_copy_(0, numbers, _floors(ranked, temperatures[numbers], counts[group], shares[group]))
        weights.masked_fill_(scores < floors, 0)
    sums = weights.nan_to_num_(0).mul_(_UNIT).long().cumsum_(1)
    totals = sums[:, -1:]
    targets = torch.minimum((totals * _column(_uniform(rows), np.float32, scores)).long(), totals - 1)
    return torch.searchsorted(sums, targets, right=True)[:, 0].clamp_(max=width - 1)


def _highest(scores: Tensor, count: int) -> Tensor:
    """In descending order."""
    if count <= _LARGEST_PARTIAL_SORT:
        return scores.topk(count).values
    if scores.is_cpu:
        return torch.from_numpy(np.sort(scores.neg().numpy())[:, :count]).neg()
    return scores.sort(descending=True).values[:, :count]


def _floors(ranked: Tensor, temperatures: Tensor, counts: NDArray[Any], shares: NDArray[Any]) -> Tensor:
    """The lowest score that top_k and then top_p leave in each row."""
    last = _column(counts - 1, np.int64, ranked)
    sums = (ranked / temperatures).exp_().cumsum_(1)
    wanted = sums.gather(1, last) * _column(np.where(shares < 1, shares, np.inf), np.float32, ranked)
    return ranked.gather(1, torch.minimum(torch.searchsorted(sums, wanted), last))


def _uniform(rows: Sequence[_Row]) -> NDArray[np.float64]:
    """SplitMix64's output at each row's position, in a stream that its seed picks."""
    seeds = np.array([row.sampling.seed for row in rows], np.uint64)
    positions = np.array([row.piece.position + len(row.piece.tokens) for row in rows], np.uint64)
    bits = _mix(_mix(seeds) + positions * np.uint64(0x9E3779B97F4A7C15))
    return np.asarray((bits >> np.uint64(40)) / 2**24)


def _mix(bits: NDArray[Any]) -> NDArray[Any]:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def _column(values: Any, dtype: type[np.generic], beside: Tensor) -> Tensor:
    return upload(np.array(values, dtype)[:, None], beside.device)
