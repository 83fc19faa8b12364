"""NNPACK's convolution on the torch backend."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from tensorpier_server.ops.nn.conv.conv2d import layer_of
from tensorpier_server.ops.nn.conv.params import Activation, Params
from tensorpier_server.ops.nn.maths.cuda import HALVES
from tensorpier_server.ops.nn.maths.on_torch import chunk_length, chunks
from tensorpier_server.ops.op import Compute
from tensorpier_server.ops.operands import FP32
from tensorpier_server.ops.run_context import require_workspace


def _conv2d(tensors: Sequence[torch.Tensor], params: Params) -> list[torch.Tensor]:
    x, w, *rest = tensors
    bias = rest[0].float() if rest else None
    layer = layer_of(tuple(tuple(tensor.shape) for tensor in tensors), params)
    top, right, bottom, left = params.padding
    height, width = top + layer.height + bottom, left + layer.width + right
    if x.numel() and w.numel():
        # TF32 holds every FP16 and BF16 number, so such inputs can use the tensor cores and still give FP32.
        tf32 = x.dtype in HALVES and w.dtype in HALVES
        # Any stride beyond the image gives one window, and libraries overflow on a huge one.
        stride = min(layer.stride_height, height), min(layer.stride_width, width)
        if (top, left) != (bottom, right):
            require_workspace(layer.batch * layer.channels * height * width * FP32.itemsize)
            x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
        w = w.float()

        def convolve(images: torch.Tensor) -> torch.Tensor:
            # `functional.conv2d` would read TF32 from a process-wide switch, which belongs to the models.
            return torch._convolution(
                images.float(),
                w,
                bias,
                stride,
                padding=(top, left),
                dilation=(1, 1),
                transposed=False,
                output_padding=(0, 0),
                groups=1,
                benchmark=False,
                deterministic=False,
                cudnn_enabled=True,
                allow_tf32=tf32,
            )

        step = chunk_length(len(x), w.numel() * math.prod(layer.out_shape[2:]), x)
        if step == len(x):
            y = convolve(x)
        else:
            y = w.new_empty(layer.out_shape)
            for part in chunks(len(x), step, x):
                y[part] = convolve(x[part])
    else:
        y = x.new_zeros(layer.out_shape, dtype=torch.float32)
        if bias is not None:
            y += bias[:, None, None]
    return [y.relu_() if params.activation is Activation.RELU else y]


IMPLEMENTATIONS: dict[str, Compute[torch.Tensor]] = {"conv2d": _conv2d}
