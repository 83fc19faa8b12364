"""Runs a decoder's steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorpier_server.backends import cuda_graphs
from tensorpier_server.backends.buckets import round_up
from tensorpier_server.backends.device_runs import to_numpy
from tensorpier_server.backends.transformers.decoding.grammar import Grammars
from tensorpier_server.backends.transformers.decoding.sampling import sample
from tensorpier_server.backends.transformers.decoding.step import Step
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors
from tensorpier_server.spec.text import SAMPLED, Piece, TextDescription

# oneDNN compiles and keeps 2 MB of kernels for each number of tokens, so a CPU's steps are padded to this many bits.
_SIZE_BITS = 4


class DecoderRunner:
    """The `Runner` of a decoder. It takes one step at a time, on either lane, and any step may be repeated."""

    def __init__(
        self, logits: Callable[[Step], Tensor], grammars: Grammars, text: TextDescription, device: Device
    ) -> None:
        assert text.decoding is not None
        self.on_device = device.on_torch
        self.logits = logits
        self._grammars, self._device = grammars, device
        self._limits = {"token": text.vocabulary, "position": text.max_tokens, "page": text.decoding.pages}
        self._spare = Piece(0, 0, [0], np.int32(text.decoding.pages).tobytes())  # on the pool's spare page
        # A step that failed on the other lane's stream may still be writing to its pages.
        self._stepped: Any = torch.get_device_module(torch.device(device.torch_device or "cpu").type).Event()

    def run(
        self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Sequence[Piece], scope: Scope
    ) -> DeviceTensors:
        step = Step(params)
        self._check(step)
        if not self._device.is_accelerator and (spare := round_up(len(step.tokens), _SIZE_BITS) - len(step.tokens)):
            step = Step([*params, *[self._spare] * spare])
        self._stepped.wait()
        try:
            with torch.inference_mode():
                results = cuda_graphs.with_room(self._device, self._step, step, params)
        except RuntimeError as failure:
            raise device_fault(failure) or failure from None
        finally:
            self._stepped.record()
        scope.checks.append(self._keep_loaded)
        return {name: tensor if self.on_device else to_numpy(tensor) for name, tensor in results.items()}

    def trim(self) -> None:
        """Its pool and graphs are part of its size, and stay."""

    def _check(self, step: Step) -> None:
        """On a GPU, an index out of range would end the worker for every model."""
        for (name, limit), values in zip(self._limits.items(), (step.tokens, step.positions, step.tables), strict=True):
            if np.min(values) < 0 or np.max(values) >= limit:
                raise ValueError(f"a step has a {name} outside the model's {limit}")

    def _step(self, step: Step, pieces: Sequence[Piece]) -> dict[str, Tensor]:
        logits = self.logits(step)
        if not (sampling := [piece for piece in pieces if piece.sampling is not None]):
            return {SAMPLED: logits.new_empty(0, dtype=torch.int32)}
        # An accelerator computes the logits while the host follows the grammars.
        return sample(logits, sampling, self._grammars.allowed(sampling))

    def _keep_loaded(self) -> None:
        """As one of a scope's checks, it keeps the weights and the pool until the device has finished with them."""
