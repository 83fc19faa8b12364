"""What the device ops share on the torch backend: matrix products, and cutting long work into stoppable chunks."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from tensorpier_server.ops.nn.maths import cuda
from tensorpier_server.ops.nn.maths.tiles import even_part, parts
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import checkpoint, require_workspace

_WIDENED_AT_ONCE = 1 << 21
# The multiply-adds in one library call, which cannot be interrupted: well under a second's worth.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 33, 1 << 41
# A product with fewer rows or columns takes about as long as one with this many, since reading the other matrix is
# the limit.
_THINNEST = 64


def chunk_length(length: int, multiply_adds_each: int, like: Tensor) -> int:
    """How many of `length` items one library call may take on this tensor's device."""
    return even_part(length, (_CPU_CHUNK if like.is_cpu else _ACCELERATOR_CHUNK) // max(multiply_adds_each, 1))


def chunks(length: int, step: int, like: Tensor) -> Iterator[slice]:
    """Slices between which the run can be stopped. An accelerator finishes each before it is given the next."""
    for part in parts(length, step):
        if part.start and not like.is_cpu:
            torch.get_device_module(like.device).current_stream().synchronize()
            checkpoint()
        yield part


def product_chunks(a: Tensor, b: Tensor, y: Tensor, *alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts the matrices or batches of `y = a @ b`, and tensors shaped like y, into views for one call each."""
    row = a.shape[-1] * max(b.shape[-1], _THINNEST)
    if y.ndim == 2:
        step = max(chunk_length(len(y), row, y), _THINNEST)
    else:
        step = chunk_length(len(y), row * max(y.shape[1], _THINNEST), y)
    if y.ndim == 3 and step == 1:
        for each in chunks(len(y), 1, y):
            yield from product_chunks(*(tensor[each.start] for tensor in (a, b, y, *alike)))
    elif step >= len(y):
        yield a, b, y, *alike
    else:
        for part in chunks(len(y), step, y):
            yield a[part], b if y.ndim == 2 else b[part], y[part], *(tensor[part] for tensor in alike)


def multiplies_natively(tensor: Tensor) -> bool:
    """Whether its device has fast products in its type, with sums in FP32."""
    if tensor.dtype in cuda.HALVES and not tensor.is_cpu:
        return True
    return tensor.dtype is torch.float32 or (tensor.dtype is torch.bfloat16 and _cpu_has_bf16())


@cache
def _cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def product(a: Tensor, b: Tensor, widen: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
    """`a @ b` in FP32. A `b` of another type is widened in blocks, which have at least a line for each row of `a`."""
    a = a.float()
    if b.dtype is torch.float32 or b.numel() <= _WIDENED_AT_ONCE:
        return a @ widen(b)
    # The blocks are whole lines of b, as it lies in memory.
    axis = -1 if b.stride(-1) > b.stride(-2) else -2
    line = b.numel() // b.shape[axis]
    step = even_part(b.shape[axis], max(_WIDENED_AT_ONCE // line, a.shape[-2]))
    require_workspace(step * line * FP32.itemsize)
    blocks = parts(b.shape[axis], step)
    if axis == -1:
        return torch.cat([a @ widen(b[..., columns]) for columns in blocks], -1)
    first = next(blocks)
    total = a[..., first] @ widen(b[..., first, :])
    for inner in blocks:
        total += a[..., inner] @ widen(b[..., inner, :])
    return total
