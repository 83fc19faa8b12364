"""Attention over texts that lie end to end in one row, each of which sees only itself."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tensorpier.protocol.tensors import Array

NAME = "tensorpier_texts"
# With a sliding window, this many queries attend at once, so that no mask is the square of a long text.
_WINDOW_BLOCK = 256


class Reach(NamedTuple):
    """Which keys a query sees, and how their scores are scaled."""

    scale: float | None
    is_causal: bool
    window: int | None  # it sees those that are fewer than this many positions away


class Layout(Protocol):
    """Where the texts are in a row of tokens."""

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach) -> torch.Tensor:
        """From [1, heads, tokens, width] to [1, tokens, heads, width]."""


class ByLength:
    """A layout for any device: the texts of each length are a batch of their own, with no copy and no mask."""

    def __init__(self, lengths: Array, spare: int) -> None:
        self._groups = [(len(list(equal)), length) for length, equal in itertools.groupby(lengths.tolist())]
        self._spare = spare

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach) -> torch.Tensor:
        _, heads, _, width = value.shape
        sources = [(each, each.storage_offset(), each.stride()) for each in (query, key, value)]
        results, start = [], 0
        for count, length in self._groups:
            queries, keys, values = [
                each.as_strided((count, heads, length, width), (length * token, head, token, last), at + start * token)
                for each, at, (_, head, token, last) in sources
            ]
            results.append(_attend_equal(queries, keys, values, reach).transpose(1, 2).reshape(1, -1, heads, width))
            start += count * length
        if self._spare:
            results.append(value.new_zeros(1, self._spare, heads, width))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def _attend_equal(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach) -> torch.Tensor:
    (scale, is_causal, window), length = reach, query.shape[2]
    if window is None or length <= window:
        return scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)
    blocks, positions = [], torch.arange(length, device=query.device)
    for start in range(0, length, _WINDOW_BLOCK):
        asking = slice(start, start + _WINDOW_BLOCK)
        seen = slice(max(0, start - window + 1), asking.stop + (0 if is_causal else window - 1))
        distance = positions[asking, None] - positions[seen]
        mask = (distance < window) & (distance > (-1 if is_causal else -window))
        blocks.append(
            scaled_dot_product_attention(query[:, :, asking], key[:, :, seen], value[:, :, seen], mask, scale=scale)
        )
    return torch.cat(blocks, dim=2)


# Its tensors are [tokens, heads, width]. It also takes where each text starts, and a length that none exceeds.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int, Reach], torch.Tensor]


class ByStarts(NamedTuple):
    """A layout for a kernel that takes texts of all lengths at once. Nothing of it is read on the host."""

    kernel: Kernel
    starts: torch.Tensor  # INT32, and then the end of the last text, repeated for any spare slots
    longest: int

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach) -> torch.Tensor:
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return self.kernel(query, key, value, self.starts, self.longest, reach)[None]


def _on_cuda(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, starts: torch.Tensor, longest: int, reach: Reach
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    scale, is_causal, window = reach
    if query.dtype != torch.float32:
        side = -1 if window is None else window - 1
        sides = (side, 0 if is_causal else side)
        return varlen_attn(query, key, value, starts, starts, longest, longest, scale=scale, window_size=sides)
    if window is not None:
        raise NotImplementedError("FP32 attention over packed texts has no sliding window on CUDA")
    # FlashAttention takes only 16 bits. This is the kernel behind torch's nested tensors.
    return torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, starts, starts, longest, longest, 0.0, int(is_causal), scale=scale
    )[0][0]


KERNELS: dict[str, Kernel] = {"cuda": _on_cuda}


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if others.get("softcap") is not None or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    is_causal = module.is_causal if is_causal is None else is_causal
    return layout.attend(query, key, value, Reach(scaling, is_causal, sliding_window)), None


AttentionInterface.register(NAME, _attention)
