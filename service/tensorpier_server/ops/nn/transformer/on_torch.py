"""InfiniCore's transformer ops on the torch backend."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tensorpier_server.ops.nn.maths import cuda
from tensorpier_server.ops.nn.maths.on_torch import chunk_length, chunks, multiplies_natively, product, product_chunks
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
# What FlashAttention takes: a head's width, and the heads that one launch has room for.
_FLASH_WIDTHS, _FLASH_HEADS = range(8, 257, 8), 65535
# cuDNN's attention is the faster one, but it plans each new shape for 55 ms or more. So it gets only a few shapes:
# whole prompts whose length is a multiple of this, at the usual widths.
_CUDNN_LENGTH_MULTIPLE, _CUDNN_WIDTHS = 1024, (64, 128)


def _gemm(tensors: Sequence[Tensor], params: GemmParams) -> list[Tensor]:
    a, b, *c = tensors
    alpha, beta = params.alpha, params.factor_of_c(len(tensors))
    batch = max({a.shape[:-2], b.shape[:-2]}, key=lambda axes: (axes not in ((), (1,)), len(axes)))
    y = a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=_result_type(a))
    if not y.numel():
        return [y]
    results = [y, *c] if beta else [y]
    if b.ndim == 3 and len(b) > 1:
        a = a.expand(len(b), -1, -1)
    elif batch:  # one b serves every row of every matrix of a
        a, b, *results = (tensor.flatten(0, -2) for tensor in (a, b, *results))

    # BLAS skips the product where alpha is 0, which would lose its NaNs.
    fused = alpha and a.numel() and multiplies_natively(y) and all(tensor.dtype is y.dtype for tensor in tensors)
    for left, right, target, *added in product_chunks(a, b, *results):
        if fused:
            multiply_add = torch.addmm if target.ndim == 2 else torch.baddbmm
            multiply_add(added[0] if added else target, left, right, beta=beta, alpha=alpha, out=target)
        else:
            sums = product(left, right).mul_(alpha)
            target.copy_(sums.add_(added[0].float(), alpha=beta) if added else sums)
    return [y]


def _rms_norm(tensors: Sequence[Tensor], params: NormParams) -> list[Tensor]:
    x, w = tensors
    return [_rounded(_normalised(x, w, params), x)]


def _add_rms_norm(tensors: Sequence[Tensor], params: NormParams) -> list[Tensor]:
    a, b, w = tensors
    total = a.to(torch.float32, copy=True).add_(_without_fp64(b))
    return [_rounded(_normalised(total, w, params), a), _rounded(total, a)]


def _normalised(x: Tensor, w: Tensor, params: NormParams) -> Tensor:
    """torch's kernel works in FP32 and rounds once, but takes only weights of the data's type."""
    if not x.numel():
        return torch.empty_like(x)
    if x.dtype is not w.dtype or x.dtype is torch.float64:
        x, w = x.float(), w.float()
    return torch.rms_norm(x, w.shape, w, params.epsilon)


def _rope(tensors: Sequence[Tensor], params: RopeParams) -> list[Tensor]:
    x, positions, sin, cos = tensors
    # They are checked on the host, since an index outside the tables would trip a device assert.
    rows = torch.from_numpy(checked_positions(positions.cpu().numpy(), len(sin))).to(x.device)
    y = torch.empty_like(x, dtype=_result_type(x))
    if not y.numel():
        return [y]  # without heads, the tokens' rows of the tables could be far larger than any input
    sin, cos = (table[rows].float().unsqueeze(-2) for table in (sin, cos))
    half = sin.shape[-1]
    axis, pairs = (-1, (half, 2)) if params.algo is RopeAlgo.GPT_J else (-2, (2, half))
    (a, b), (first, second) = (each.view(*x.shape[:-1], *pairs).unbind(axis) for each in (_without_fp64(x), y))
    # Beside FP32 tables, the kernels widen x as they read it, and round y as they write it.
    torch.addcmul(a * cos, b, sin, value=-1, out=first)
    torch.addcmul(a * sin, b, cos, out=second)
    return [y]


def _swiglu(tensors: Sequence[Tensor], params: NoParams) -> list[Tensor]:
    up, gate = tensors
    if up.numel() and cuda.SWIGLU.takes(up, gate):
        return [cuda.SWIGLU.run(up, gate)]
    return [_rounded(functional.silu(gate.float()).mul_(_without_fp64(up)), up)]


def _causal_softmax(tensors: Sequence[Tensor], params: NoParams) -> list[Tensor]:
    x = _without_fp64(tensors[0])
    if not x.numel():
        return [torch.empty_like(x)]
    rows, columns = x.shape[-2:]
    weights = torch.where(_later(rows, columns, x.device), -math.inf, x).softmax(-1)
    # A row that holds NaN would otherwise have it in its hidden columns too.
    return [weights.tril_(columns - rows)]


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
    if width in _FLASH_WIDTHS and heads <= _FLASH_HEADS and cuda.FLASH_ATTENTION.takes(q):
        _attend_fused(q, k_cache, v_cache, params.pos, y)
    else:
        _attend_in_fp32(q, k_cache, v_cache, params.pos, y)
    return [y]


def _attend_fused(q: Tensor, k_cache: Tensor, v_cache: Tensor, pos: int, y: Tensor) -> None:
    heads, count, width = q.shape
    step = chunk_length(count, heads * width * (2 * pos + count), q)
    # The kernel's result, in its own layout, and one FP32 sum for each of its rows.
    require_workspace(heads * step * (width * q.element_size() + FP32.itemsize))
    plannable = not pos and step == count and count % _CUDNN_LENGTH_MULTIPLE == 0 and width in _CUDNN_WIDTHS
    kernel = cuda.CUDNN_ATTENTION if plannable and cuda.CUDNN_ATTENTION.takes(q) else cuda.FLASH_ATTENTION
    for rows in chunks(count, step, q):
        seen = pos + rows.stop
        attended = kernel.run(q[:, rows], k_cache[:, :seen], v_cache[:, :seen])
        # Moving four elements at a time makes the transposition several times faster.
        y[rows].view(torch.int64).copy_(attended.view(torch.int64).transpose(0, 1))


def _attend_in_fp32(q: Tensor, k_cache: Tensor, v_cache: Tensor, pos: int, y: Tensor) -> None:
    (heads, count, width), cache_heads, length = q.shape, len(k_cache), pos + q.shape[1]
    step = even_part(count, _BLOCK_SCORES // (heads * length))
    widens_once = step < count and k_cache.dtype is not torch.float32
    require_workspace((2 * heads * step + widens_once * 2 * cache_heads * width) * length * FP32.itemsize)
    keys, values = (cache[:, :length].float() if widens_once else cache for cache in (k_cache, v_cache))
    for rows in parts(count, step):
        seen, block = pos + rows.stop, rows.stop - rows.start
        # The query heads that share a cache head are rows of one product.
        queries = q[:, rows].float().reshape(cache_heads, -1, width) * width**-0.5
        scores = product(queries, keys[:, :seen].mT)
        if block > 1:
            scores.view(heads, block, seen)[..., -block:].masked_fill_(_later(block, block, q.device), -math.inf)
        y[rows] = product(scores.softmax(-1), values[:, :seen]).view(heads, block, width).transpose(0, 1)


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


def _without_fp64(tensor: Tensor) -> Tensor:
    """The tensor itself, but FP64 rounded to FP32, which is what it counts as."""
    return tensor.float() if tensor.dtype is torch.float64 else tensor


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
