"""Matrix products on the torch backend."""

from collections.abc import Callable

import torch

from tensorpier_server.ops.nn.maths.tiles import even_part, parts
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import require_workspace

_WIDENED_AT_ONCE = 1 << 21


def product(
    a: torch.Tensor, b: torch.Tensor, widen: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.float
) -> torch.Tensor:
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
