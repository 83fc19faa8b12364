"""sentence-transformers' ways of making one vector of a text's token states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.transformers.encoding.texts import Texts, on_device
from tensorpier_server.spec.text import NOT_POOLED

# By their older names, and in the order in which a config of that form joins them.
MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def pool(modes: Sequence[str], states: torch.Tensor, texts: Texts, first_rows: Array) -> torch.Tensor:
    """`states` is [rows, width], and each text's rows begin at its `first_rows`. The result is FP32."""
    vectors = [_pool(mode, states, texts, first_rows) for mode in modes]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, dim=1)


def _pool(mode: str, states: torch.Tensor, texts: Texts, first_rows: Array) -> torch.Tensor:
    device, is_pooled = states.device, texts.tokens & NOT_POOLED == 0
    counts = np.add.reduceat(is_pooled, texts.starts, dtype=np.int64)
    if mode in ("cls", "lasttoken"):
        positions = texts.lengths - 1 if mode == "lasttoken" else (texts.lengths - counts) % texts.lengths
        return states.index_select(0, on_device(first_rows + positions, device)).float()
    positions, offsets = texts.positions, on_device(counts.cumsum() - counts, device)
    rows = on_device((texts.for_tokens(first_rows) + positions)[is_pooled], device)
    if mode in ("mean", "max"):
        return embedding_bag(rows, states.float(), offsets, mode=mode)
    weights = (positions + 1) * is_pooled if mode == "weightedmean" else is_pooled
    totals = np.add.reduceat(weights, texts.starts) if mode == "weightedmean" else np.sqrt(counts)
    shares = on_device((weights / texts.for_tokens(totals.clip(1)))[is_pooled].astype(np.float32), device)
    return embedding_bag(rows, states.float(), offsets, mode="sum", per_sample_weights=shares)
