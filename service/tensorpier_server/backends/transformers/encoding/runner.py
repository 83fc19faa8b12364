"""Runs an encoder's batches. Both lanes may be in one runner at once."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends import cuda_graphs
from tensorpier_server.backends.transformers.encoding.network import Batching, Network
from tensorpier_server.backends.transformers.encoding.sentence_modules import Step
from tensorpier_server.backends.transformers.encoding.texts import Texts, on_device
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors
from tensorpier_server.spec.text import TOKENS, VALUES

# Queued work cannot be stopped, so the host stays at most this many parts ahead of an accelerator.
_PARTS_AHEAD = 3


class EncoderRunner:
    """The `Runner` of an embedder, a reranker or a text classifier. It runs a batch in parts, sorted by length."""

    on_device = False

    def __init__(
        self, network: Network, batching: Batching, steps: Sequence[Step], max_tokens: int, device: Device
    ) -> None:
        """`steps` are what follows the network's pooled states or logits."""
        self._network, self._batching, self._steps = network, batching, steps
        self._max_tokens, self._device = max_tokens, device
        self._new_event = torch.get_device_module(network.device.type).Event if device.is_accelerator else None

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors:
        rows = inputs[TOKENS].ravel().tolist()
        order = sorted(range(len(rows)), key=list(map(len, rows)).__getitem__)
        texts = Texts.of([rows[at] for at in order])
        self._check(texts)
        try:
            with torch.inference_mode():
                values = self.values(texts, scope)
                if len(rows) > 1:
                    values = values.index_select(0, on_device(np.argsort(order), values.device))
        except RuntimeError as failure:
            raise device_fault(failure) or failure from None
        scope.checks.append(self._outlive_the_run)
        return {VALUES: values if self._device.is_accelerator else values.contiguous().numpy()}

    def values(self, texts: Texts, scope: Scope | None = None) -> torch.Tensor:
        results: list[torch.Tensor] = []
        queued: deque[Any] = deque()
        for part in texts.parts(self._batching.fits):
            if results and self._new_event is not None:
                queued.append(event := self._new_event())
                event.record()
                if len(queued) >= _PARTS_AHEAD:
                    queued.popleft().synchronize()
            if scope is not None and scope.interrupt.requested:
                raise Cause.TIMEOUT.error("it was interrupted")
            results.append(cuda_graphs.with_room(self._device, self._batching, part))
        values = results[0] if len(results) == 1 else torch.cat(results)
        for step in self._steps:
            values = step(values)
        return values

    def trim(self) -> None:
        self._batching.trim()

    def _outlive_the_run(self) -> None:
        """As a check, it keeps the weights that queued work reads, should the model be unloaded meanwhile."""

    def _check(self, texts: Texts) -> None:
        """The engine has done so too, but an index beyond a table would cost an accelerator its worker."""
        if not len(texts.lengths) or not texts.lengths[0]:
            raise Cause.BAD_REQUEST.error("a text has no tokens")
        if texts.longest > self._max_tokens:
            raise Cause.BAD_REQUEST.error(f"a text has {texts.longest} tokens, and the model takes {self._max_tokens}")
        if texts.tokens.min() < 0 or texts.ids.max() >= self._network.vocabulary:
            raise Cause.BAD_REQUEST.error(f"a token id is outside the model's vocabulary of {self._network.vocabulary}")
