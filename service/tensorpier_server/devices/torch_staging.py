"""Copies between host and device through pinned buffers, so that one part crosses while the next is being filled."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorpier.protocol.tensors import Array
from tensorpier_server.devices.torch_types import bytes_of

PART_BYTES = 4 * 1024 * 1024
_BUFFERS = 4


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    array: Array
    crossed: Any  # an event


class Staging:
    def __init__(self, pinned: bool, new_event: Callable[[], Any]) -> None:
        tensors = [torch.empty(PART_BYTES, dtype=torch.uint8, pin_memory=pinned) for _ in range(_BUFFERS)]
        self._buffers = itertools.cycle([_Buffer(tensor, tensor.numpy(), new_event()) for tensor in tensors])

    def send(self, array: Array, tensor: torch.Tensor) -> None:
        """The array is free again on return. Later work on the stream sees the whole tensor."""
        source, destination = array.reshape(-1).view(np.uint8), bytes_of(tensor)
        for start in range(0, len(source), PART_BYTES):
            part, buffer = source[start : start + PART_BYTES], next(self._buffers)
            buffer.crossed.synchronize()
            buffer.array[: len(part)] = part
            destination[start : start + len(part)].copy_(buffer.tensor[: len(part)], non_blocking=True)
            buffer.crossed.record()

    def fetch(self, tensor: torch.Tensor, array: Array) -> None:
        source, destination = bytes_of(tensor), array.reshape(-1).view(np.uint8)
        for first in range(0, len(destination), PART_BYTES * _BUFFERS):
            starts = range(first, len(destination), PART_BYTES)[:_BUFFERS]
            crossing = [(start, next(self._buffers)) for start in starts]
            for start, buffer in crossing:
                part = source[start : start + PART_BYTES]
                buffer.tensor[: len(part)].copy_(part, non_blocking=True)
                buffer.crossed.record()
            for start, buffer in crossing:
                buffer.crossed.synchronize()
                landing = destination[start : start + PART_BYTES]
                landing[:] = buffer.array[: len(landing)]
