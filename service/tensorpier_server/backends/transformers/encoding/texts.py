"""The token ids of a batch of texts, on the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch

from tensorpier.protocol.tensors import Array
from tensorpier_server.spec.text import SECOND_SEGMENT, TOKEN_ID


class Texts:
    """Texts end to end, the shortest first. Their tokens keep the flags that the engine set."""

    def __init__(self, tokens: Array, lengths: Array) -> None:
        self.tokens, self.lengths = tokens, lengths
        self.starts = lengths.cumsum() - lengths

    @classmethod
    def of(cls, rows: Sequence[bytes]) -> Self:
        return cls(np.frombuffer(b"".join(rows), "<i4"), np.array([len(row) // 4 for row in rows], np.int64))

    @property
    def longest(self) -> int:
        return int(self.lengths[-1])

    @property
    def ids(self) -> Array:
        return self.tokens & TOKEN_ID

    @property
    def type_ids(self) -> Array:
        return self.tokens // SECOND_SEGMENT

    @property
    def positions(self) -> Array:
        return np.arange(len(self.tokens)) - self.for_tokens(self.starts)

    def for_tokens(self, of_texts: Array) -> Array:
        return of_texts.repeat(self.lengths)

    def parts(self, fits: Callable[[int, int, int], bool]) -> Iterator["Texts"]:
        """`fits` is given a part's texts, tokens and longest length. A text that fits no part is one by itself."""
        first = start = tokens = 0
        for at, length in enumerate(self.lengths.tolist()):
            if tokens and not fits(at - first + 1, tokens + length, length):
                yield Texts(self.tokens[start : start + tokens], self.lengths[first:at])
                first, start, tokens = at, start + tokens, 0
            tokens += length
        yield Texts(self.tokens[start:], self.lengths[first:]) if first else self


def on_device(array: Array, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory does not wait for the work that is already queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
