"""NNPACK's convolution on the torch backend."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from tensorpier_server.ops.nn.conv.conv2d import layer_of
from tensorpier_server.ops.nn.conv.params import Activation, Params
from tensorpier_server.ops.op import Compute
from tensorpier_server.ops.run_context import require_workspace


def _conv2d(tensors: Sequence[torch.Tensor], params: Params) -> list[torch.Tensor]:
    x, w, *rest = tensors
    bias = rest[0] if rest else None
    layer = layer_of(tuple(tuple(tensor.shape) for tensor in tensors), params)
    top, right, bottom, left = params.padding
    height, width = top + layer.height + bottom, left + layer.width + right
    if x.numel() and w.numel():
        # Any stride beyond the image gives one window, and libraries overflow on a huge one.
        stride = min(layer.stride_height, height), min(layer.stride_width, width)
        if (top, left) != (bottom, right):
            require_workspace(layer.batch * layer.channels * height * width * x.element_size())
            x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
        y = functional.conv2d(x, w, bias, stride, (top, left))
    else:
        y = x.new_zeros(layer.out_shape)
        if bias is not None:
            y += bias[:, None, None]
    return [y.relu_() if params.activation is Activation.RELU else y]


IMPLEMENTATIONS: dict[str, Compute[torch.Tensor]] = {"conv2d": _conv2d}
