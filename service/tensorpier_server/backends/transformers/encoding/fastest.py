"""Chooses how a network batches its texts: in the fastest way that gives what each text gives alone."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends import self_check
from tensorpier_server.backends.transformers.checkpoint import Checkpoint
from tensorpier_server.backends.transformers.encoding import attention
from tensorpier_server.backends.transformers.encoding.network import Batching, Network
from tensorpier_server.backends.transformers.encoding.packed import Packed, PackedInBuckets, can_pack
from tensorpier_server.backends.transformers.encoding.padded import Padded
from tensorpier_server.backends.transformers.encoding.texts import Texts
from tensorpier_server.backends.transformers.linears import PrepackedLinears
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.text import SECOND_SEGMENT

# The tokens of one run. A CPU's activations then stay in its caches.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 1024, 8192
# Two are equal, as those share a call of attention, and the last is beyond ModernBERT's sliding window.
_PROBE_LENGTHS = (3, 9, 9, 14, 86)
_PROBE_TEXT = "Five boats lay at the pier, and the harbour master asked which of them would sail first. " * 6
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_FP32_TOLERANCE = 1e-3

log = logging.getLogger(__name__)


def probe_texts(tokenize: Callable[[str], list[int]], network: Network, max_tokens: int) -> Texts:
    """Real words between the model's own special tokens, as random ids can overflow 16 bits."""
    ids, rows = tokenize(_PROBE_TEXT), []
    for at, length in enumerate(min(each, max_tokens, len(ids)) for each in _PROBE_LENGTHS):
        row = np.array([ids[0], *np.roll(ids[1:-1], -3 * at)[: max(0, length - 2)], ids[-1]][:length], "<i4")
        row = row.clip(max=network.vocabulary - 1)
        row[length // 2 :] |= SECOND_SEGMENT * (at % 2)
        rows.append(row.astype("<i4").tobytes())
    return Texts.of(rows)


@torch.inference_mode()
def fastest_batching(network: Network, checkpoint: Checkpoint, probe: Texts) -> Batching:
    model, alone = network.model, Padded(network, 0)
    budget = _ACCELERATOR_BUDGET if checkpoint.device.is_accelerator else _CPU_BUDGET
    precision = _PRECISIONS.get(model.dtype)
    due = torch.cat([alone(text) for text in probe.parts(alone.fits)]).cpu().numpy()
    if not np.isfinite(due).all():
        advice = "; its values may be too large for fp16, so try precision = 'bf16'" * (precision == "fp16")
        raise Cause.BAD_REQUEST.error(f"it gives NaN or infinity for an ordinary text{advice}")

    def passes(what: str, run: Callable[[], torch.Tensor]) -> bool:
        try:
            got = run().cpu().numpy()
            tolerance = self_check.tolerance(precision) if precision else _FP32_TOLERANCE
            self_check.check(lambda _: {"values": got}, lambda _: {"values": due}, [{}], tolerance)
        except Exception as failure:
            if device_fault(failure) is not None:
                raise
            log.warning("%s does without %s: %r", checkpoint.options.label, what, str(failure).partition("\n")[0])
            return False
        return True

    def choose() -> Batching:
        if can_pack(network):
            own, kernel = model.config._attn_implementation, attention.KERNELS.get(network.device.type)
            packed = Packed(network, budget) if kernel is None else PackedInBuckets(network, budget, kernel)
            model.set_attn_implementation(attention.NAME)
            if passes("packing", lambda: packed(probe)):
                return packed
            model.set_attn_implementation(own)
        padded = Padded(network, budget)
        return padded if passes("batches", lambda: padded(probe)) else alone

    def run_prepacked() -> torch.Tensor:
        linears.apply()
        return torch.cat([batching(part) for part in probe.parts(batching.fits)])

    batching, linears = choose(), PrepackedLinears(model)
    if network.device.type == "cpu" and not passes("prepacked weights", run_prepacked):
        linears.undo()
    if isinstance(batching, PackedInBuckets):
        batching.use_graphs(checkpoint, self_check.tolerance(precision))
    return batching
