"""InfiniCore's transformer ops on the torch backend."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorpier_server.ops.nn.maths.on_torch import product
from tensorpier_server.ops.nn.maths.tiles import even_part, parts
from tensorpier_server.ops.nn.transformer.attention import AttentionParams
from tensorpier_server.ops.nn.transformer.elementwise import RopeAlgo, RopeParams, checked_positions
from tensorpier_server.ops.nn.transformer.gemm import GemmParams
from tensorpier_server.ops.nn.transformer.norms import NormParams
from tensorpier_server.ops.nn.transformer.rearrange import RearrangeParams, plan
from tensorpier_server.ops.nn.transformer.sampling import WORKSPACE_BYTES_A_LOGIT, SampleParams
from tensorpier_server.ops.op import Compute
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.params import NoParams
from tensorpier_server.ops.run_context import require_workspace

_BLOCK_SCORES = 1 << 22


def _gemm(tensors: Sequence[Tensor], params: GemmParams) -> list[Tensor]:
    a, b, *c = tensors
    y = product(a, b)
    if params.alpha != 1:
        y *= params.alpha
    if beta := params.factor_of_c(len(tensors)):
        y.add_(c[0].float(), alpha=beta)
    return [_rounded(y, a)]


def _rms_norm(tensors: Sequence[Tensor], params: NormParams) -> list[Tensor]:
    x, w = tensors
    return [_rounded(_normalised(x.float(), w, params), x)]


def _add_rms_norm(tensors: Sequence[Tensor], params: NormParams) -> list[Tensor]:
    a, b, w = tensors
    total = a.float() + b.float()
    return [_rounded(_normalised(total, w, params), a), _rounded(total, a)]


def _normalised(x: Tensor, w: Tensor, params: NormParams) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    return (x * (x.square().mean(-1, keepdim=True) + params.epsilon).rsqrt()).mul_(w.float())


def _rope(tensors: Sequence[Tensor], params: RopeParams) -> list[Tensor]:
    x, positions, sin, cos = tensors
    rows = positions.long()
    if rows.numel():
        # An index outside the tables would trip a device assert.
        checked_positions(np.array(torch.stack([rows.min(), rows.max()]).tolist()), len(sin))
    if not x.numel():
        # Without heads, the tokens' rows of the tables could be far larger than any input.
        return [_rounded(torch.empty_like(x), x)]
    sin, cos = (table[rows].float().unsqueeze(-2) for table in (sin, cos))
    half = sin.shape[-1]
    axis, pairs = (-1, (half, 2)) if params.algo is RopeAlgo.GPT_J else (-2, (2, half))
    a, b = x.float().reshape(*x.shape[:-1], *pairs).unbind(axis)
    return [_rounded(torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2), x)]


def _swiglu(tensors: Sequence[Tensor], params: NoParams) -> list[Tensor]:
    up, gate = tensors
    return [_rounded(torch.nn.functional.silu(gate.float()).mul_(up.float()), up)]


def _causal_softmax(tensors: Sequence[Tensor], params: NoParams) -> list[Tensor]:
    (x,) = tensors
    if not x.numel():
        return [_rounded(torch.empty_like(x), x)]
    rows, columns = x.shape[-2:]
    scores = x.float().masked_fill(_later(rows, columns, x.device), -math.inf)
    # A row that holds NaN would otherwise have it in its hidden columns too.
    return [_rounded(scores.softmax(-1).tril_(columns - rows), x)]


def _later(rows: int, columns: int, device: torch.device) -> Tensor:
    """Where the column is a later position than the row, if the last row is at the last column."""
    positions = torch.arange(columns, device=device)
    return positions > positions[columns - rows :, None]


def _attention(tensors: Sequence[Tensor], params: AttentionParams) -> list[Tensor]:
    q, k, v, k_cache, v_cache = tensors
    (heads, count, width), length = q.shape, params.pos + q.shape[1]
    k_cache[:, params.pos : length] = k
    v_cache[:, params.pos : length] = v
    y = q.new_empty((count, heads, width), dtype=_result_type(q))
    if not y.numel():
        return [y]

    step = even_part(count, _BLOCK_SCORES // (heads * length))
    widens_once = step < count and k_cache.dtype is not torch.float32
    require_workspace((2 * heads * step + widens_once * 2 * len(k) * width) * length * FP32.itemsize)
    keys, values = (cache[:, :length].float() if widens_once else cache for cache in (k_cache, v_cache))
    for rows in parts(count, step):
        seen, block = params.pos + rows.stop, rows.stop - rows.start
        # The query heads that share a cache head are rows of one product.
        queries = q[:, rows].float().reshape(len(k), -1, width) * width**-0.5
        scores = product(queries, keys[:, :seen].mT)
        if block > 1:
            scores.view(heads, block, seen)[..., -block:].masked_fill_(_later(block, block, q.device), -math.inf)
        y[rows] = product(scores.softmax(-1), values[:, :seen]).view(heads, block, width).transpose(0, 1)
    return [y]


def _random_sample(tensors: Sequence[Tensor], params: SampleParams) -> list[Tensor]:
    require_workspace(tensors[0].numel() * WORKSPACE_BYTES_A_LOGIT)
    # Adding 0 turns -0 into 0, which a sort by bits would tell apart.
    logits = tensors[0].float().flatten().nan_to_num(-math.inf, math.inf, -math.inf) + 0.0
    if params.greedy:
        return [logits.argmax().int()]
    ranked, order = logits.sort(descending=True, stable=True)
    weights = ((ranked - ranked[0]) / params.temperature).exp().nan_to_num(0)
    sums = weights.masked_fill_(ranked == ranked[0], 1).cumsum(0)
    candidates = sums[: params.topk]
    threshold = params.random_val * torch.minimum(candidates[-1], params.topp * sums[-1])
    return [order.gather(0, (candidates < threshold).sum(0, keepdim=True)).reshape(()).int()]


def _rearrange(tensors: Sequence[Tensor], params: RearrangeParams) -> list[Tensor]:
    (x,) = tensors
    copy = plan(tuple(x.shape), params)
    bits = _INTEGERS_BY_SIZE[x.element_size()]
    y = (x.new_zeros if copy.has_gaps else x.new_empty)(copy.result_shape, dtype=bits)
    if y.numel():
        # torch has no negative strides, so those axes are read from their far ends and flipped.
        backwards = [axis for axis, stride in enumerate(copy.source_strides) if stride < 0]
        start = copy.offset + sum((copy.shape[axis] - 1) * copy.source_strides[axis] for axis in backwards)
        source = x.flatten().view(bits)[start:].as_strided(copy.shape, [abs(each) for each in copy.source_strides])
        y.as_strided(copy.shape, copy.result_strides).copy_(source.flip(backwards) if backwards else source)
    return [y.view(x.dtype)]


def _result_type(like: Tensor) -> torch.dtype:
    return torch.float32 if like.dtype is torch.float64 else like.dtype


def _rounded(result: Tensor, like: Tensor) -> Tensor:
    return result.to(_result_type(like))


# Few of torch's kernels take its wider unsigned types, or FP8.
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

IMPLEMENTATIONS: dict[str, Compute[Tensor]] = {
    "gemm": _gemm,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "rope": _rope,
    "swiglu": _swiglu,
    "causal_softmax": _causal_softmax,
    "attention": _attention,
    "random_sample": _random_sample,
    "rearrange": _rearrange,
}
