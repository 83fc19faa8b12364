"""NNPACK's other layers on the torch backend."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tensorpier_server.ops.nn.layers.activations import ReluParams, SoftmaxParams
from tensorpier_server.ops.nn.layers.pooling import MaxPoolParams, Windows
from tensorpier_server.ops.nn.maths.cuda import FP32_PRODUCT
from tensorpier_server.ops.nn.maths.on_torch import product, product_chunks
from tensorpier_server.ops.op import Compute
from tensorpier_server.ops.params import NoParams
from tensorpier_server.ops.run_context import checkpoint, require_workspace

_HALF_EXPONENT_STEP = 1 << 10
# Beyond this area, one axis at a time is less work.
_LARGEST_WINDOW_AT_ONCE = 64


def _fully_connected(tensors: Sequence[Tensor], params: NoParams) -> list[Tensor]:
    x, w = tensors
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _linear(rows, w, FP32_PRODUCT.run if rows.numel() and FP32_PRODUCT.takes(x, w) else product)
    # The two kinds of half differ only in weights that would leave inf or NaN in this result.
    if w.dtype is torch.float16 and not y.sum().isfinite():
        y = _linear(rows, w, partial(product, widen=_from_alternative_half))
    return [y.view(*x.shape[:-1], len(w))]


def _linear(rows: Tensor, w: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    y = rows.new_empty((len(rows), len(w)), dtype=torch.float32)
    for a, b, target in product_chunks(rows, w.T, y):
        if target is y:
            return multiply(a, b)
        target.copy_(multiply(a, b))
    return y


def _from_alternative_half(w: Tensor) -> Tensor:
    halved = (w.view(torch.int16) - _HALF_EXPONENT_STEP).view(torch.float16)
    return torch.where(w.isfinite(), w.float(), halved.float() * 2)


def _relu(tensors: Sequence[Tensor], params: ReluParams) -> list[Tensor]:
    slope = params.negative_slope
    # torch's own kernel also scales +0.0, which such a slope leaves as it is.
    if math.isfinite(slope) and math.copysign(1, slope) > 0:
        return [functional.leaky_relu(tensors[0].float(), slope)]
    return _rectify(tensors, params)


def _rectify(tensors: Sequence[Tensor], params: ReluParams) -> list[Tensor]:
    values, signs = tensors[0].float(), tensors[-1]
    negative = signs.view(torch.int32 if signs.dtype is torch.float32 else torch.int16) < 0
    return [torch.where(negative, values * params.negative_slope, values)]


def _softmax(tensors: Sequence[Tensor], params: SoftmaxParams) -> list[Tensor]:
    return [tensors[0].softmax(params.axis, torch.float32)]


def _max_pool2d(tensors: Sequence[Tensor], params: MaxPoolParams) -> list[Tensor]:
    # A maximum is exact in any type, so only the result is widened.
    return [_pooled(tensors[0], params).float()]


def _pooled(x: Tensor, params: MaxPoolParams) -> Tensor:
    counts = tuple(map(Windows.count_over, params.axes, x.shape[-2:]))
    if not x.numel():
        return x.new_empty((*x.shape[:-2], *counts))
    if math.prod(params.kernel_size) > _LARGEST_WINDOW_AT_ONCE:
        # With the axis that shrinks most first, what lies between is no larger than x or the result.
        for axis in sorted((-2, -1), key=lambda axis: params.axes[axis].count_over(x.shape[axis]) / x.shape[axis]):
            x = _maxima_along(x, axis, params.axes[axis])
        return x
    if all(map(_is_torchs_ceil_mode, params.axes, x.shape[-2:], counts)):
        size, stride, before, _ = zip(*params.axes, strict=True)
        return functional.max_pool2d(x, size, stride, before, ceil_mode=True)
    down, across = map(_padded_to_the_last_window, params.axes, x.shape[-2:])
    if any(padding := (across.before, across.after, down.before, down.after)):
        height, width = x.shape[-2] + down.before + down.after, x.shape[-1] + across.before + across.after
        require_workspace(math.prod(x.shape[:-2]) * height * width * x.element_size())
        x = functional.pad(x, padding, value=-math.inf)
    return functional.max_pool2d(x, (down.size, across.size), (down.stride, across.stride))


def _is_torchs_ceil_mode(windows: Windows, length: int, count: int) -> bool:
    """Whether torch's own padding gives the same windows, so that no padded copy is needed."""
    even = windows.before == windows.after <= windows.size // 2
    return even and windows.size <= length and (count - 1) * windows.stride < windows.before + length


def _padded_to_the_last_window(windows: Windows, length: int) -> Windows:
    end = (windows.count_over(length) - 1) * windows.stride + windows.size
    return windows._replace(after=end - windows.before - length)


def _maxima_along(x: Tensor, axis: int, windows: Windows) -> Tensor:
    """Each pass doubles the span that a cell is the maximum of, so the work hardly grows with the window."""
    length = x.shape[axis]
    size, count = min(windows.size, length), windows.count_over(length)
    require_workspace(2 * (x.numel() // length) * (length + 2 * size) * x.element_size())
    maxima, span = functional.pad(x, (size, size) if axis == -1 else (0, 0, size, size), value=-math.inf), 1
    while span < size:
        checkpoint()
        step = min(span, size - span)
        cells = maxima.shape[axis] - step
        maxima, span = torch.maximum(maxima.narrow(axis, 0, cells), maxima.narrow(axis, step, cells)), span + step
    # Cell i now covers the `size` pixels before pixel i.
    starts = torch.arange(count, device=x.device) * windows.stride - windows.before
    ends = torch.where(starts > 0, starts.clamp(max=length) + size, (starts + windows.size).clamp(max=length))
    return maxima.index_select(axis, ends)


IMPLEMENTATIONS: dict[str, Compute[Tensor]] = {
    "fully_connected": _fully_connected,
    "relu": _relu,
    "relu_grad": _rectify,
    "softmax": _softmax,
    "max_pool2d": _max_pool2d,
}
