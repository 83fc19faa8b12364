"""A step's pieces as arrays, with all sequences' tokens in one row."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tensorpier_server.spec.text import PAGE_TOKENS, Piece

Integers: TypeAlias = NDArray[np.integer[Any]]


class Step:
    """Where each piece's tokens lie in the packed row and in the pool."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        # For each piece.
        self.starts = np.array([piece.position for piece in pieces])
        self.counts = np.array([len(piece.tokens) for piece in pieces])
        self.firsts = _offsets(self.counts)  # in the packed row
        table_sizes = np.array([len(piece.pages) // 4 for piece in pieces])
        self.table_starts = _offsets(table_sizes)
        self.tables = np.frombuffer(b"".join([piece.pages for piece in pieces]), np.int32)
        if (self.starts + self.counts > table_sizes * PAGE_TOKENS).any():
            raise ValueError("a piece has too few pages for its tokens")
        # For each token.
        self.tokens = np.array(list(chain.from_iterable([piece.tokens for piece in pieces])))
        owners, within = spread(self.counts)
        self.positions = self.starts[owners] + within
        self.slots = self.slots_of(owners, self.positions)
        # The tokens whose logits are wanted.
        self.kept = (self.firsts + self.counts - 1)[[piece.sampling is not None for piece in pieces]]

    @property
    def only_decodes(self) -> bool:
        return len(self.tokens) == len(self.counts)

    def slots_of(self, pieces: Integers, positions: Integers) -> Integers:
        pages = self.tables[self.table_starts[pieces] + positions // PAGE_TOKENS]
        slots: Integers = pages.astype(np.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        return slots


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For runs of these lengths, end to end: each element's run, and its index in that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - _offsets(counts)[runs]


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """On the host, in memory from which a copy to the device does not wait for the work before it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=device.type == "cuda")


def _offsets(counts: Integers) -> Integers:
    offsets: Integers = counts.cumsum() - counts
    return offsets
