"""torch's kernels for FP16 and BF16 that exist only on CUDA.

Each is compared with plain FP32 arithmetic on a probe before its first use. If it fails or differs, the log says so,
and the op takes the path that other devices take.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.cuda import jiterator

log = logging.getLogger(__name__)

HALVES = (torch.float16, torch.bfloat16)

_SWIGLU_SOURCE = "template <typename T> T swiglu(T up, T gate) { return gate / (T(1) + ::exp(-gate)) * up; }"


class CudaKernel(NamedTuple):
    """A kernel, the FP32 arithmetic that it stands for, and the shapes of the inputs on which they are compared."""

    name: str
    run: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    probe: Sequence[tuple[int, ...]]

    def takes(self, first: Tensor, *others: Tensor) -> bool:
        """Whether these tensors have one 16-bit type, for which the kernel works on their device."""
        suited = first.dtype in HALVES and all(other.dtype is first.dtype for other in others) and _on_cuda(first)
        return suited and _passes_probe(self, first.device, first.dtype)


def _on_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def _passes_probe(kernel: CudaKernel, device: torch.device, dtype: torch.dtype) -> bool:
    seeded = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=seeded).to(dtype) for shape in kernel.probe]
    due, tolerance = kernel.reference(*map(Tensor.float, inputs)), 4 * torch.finfo(dtype).eps
    try:
        got = kernel.run(*(each.to(device) for each in inputs)).float().cpu()
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernel
    except Exception as failure:
        fault = str(failure).partition("\n")[0]
    else:
        if got.shape == due.shape and torch.allclose(got, due, tolerance, tolerance):
            return True
        fault = "its result differs"
    log.warning("%s is not used for %s on %s, so the op runs slower, in FP32: %s", kernel.name, dtype, device, fault)
    return False


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, torch.float32) if a.ndim == 2 else torch.bmm(a, b, torch.float32)


@cache
def _swiglu() -> Callable[..., Tensor]:
    """NVRTC, which comes with torch, compiles it. For 16-bit tensors T is float, so the result is rounded once."""
    return jiterator._create_jit_fn(_SWIGLU_SOURCE)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Unlike `scaled_dot_product_attention`, it lines the last query up with the last key, as a cache needs.
    y: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(q[None], k[None], v[None], is_causal=True)[0]
    return y[0]


def _cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # Called by name, because the process-wide switch that would select it is off for the sake of models.
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    y: Tensor = attend(q[None], k[None], v[None], None, compute_log_sumexp=False, is_causal=True)[0]
    return y[0]


def _plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    hidden = torch.full((q.shape[1], k.shape[1]), -math.inf).triu(k.shape[1] - q.shape[1] + 1)
    return (q @ k.mT / math.sqrt(q.shape[2]) + hidden).softmax(-1) @ v


FP32_PRODUCT = CudaKernel("cuBLAS's product with an FP32 result", _product, torch.matmul, ((2, 24, 64), (2, 64, 40)))
SWIGLU = CudaKernel(
    "the fused swiglu",
    lambda up, gate: _swiglu()(up, gate),
    lambda up, gate: up * gate * gate.sigmoid(),
    ((3, 1000), (3, 1000)),
)
# Both take queries [Hq, S, D] with keys and values [Hkv, T, D], and give [Hq, S, D]. For cuDNN, T must equal S.
FLASH_ATTENTION = CudaKernel(
    "FlashAttention", _flash_attention, _plain_attention, ((4, 24, 64), (2, 40, 64), (2, 40, 64))
)
CUDNN_ATTENTION = CudaKernel(
    "cuDNN's attention", _cudnn_attention, _plain_attention, ((4, 128, 64), (2, 128, 64), (2, 128, 64))
)
