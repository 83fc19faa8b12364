"""Ascend's numerics on the torch backend."""

from collections.abc import Callable

import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Shape
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH
from tensorpier_server.ops.nn.ascend.cast import cast
from tensorpier_server.ops.nn.ascend.library import CACHED_PIECE, Namespace
from tensorpier_server.ops.nn.ascend.matmul import matmul
from tensorpier_server.ops.nn.maths.cuda import FP32_PRODUCT
from tensorpier_server.ops.op import Compute

# Large enough to hide the cost of launching a kernel.
_ACCELERATOR_PIECE = 1 << 20


class Torch:
    """The `Library` of the torch backend."""

    xp: Namespace = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # On a CPU, larger pieces would have threads meet after each short pass, which stalls while a core is busy.
        self.piece = CACHED_PIECE if device.type == "cpu" else _ACCELERATOR_PIECE

    def element_of(self, tensor: torch.Tensor) -> ElementType:
        return ElementType.of(FROM_TORCH[tensor.dtype])

    def new_output(self, shape: Shape, element: ElementType) -> torch.Tensor:
        return torch.empty(shape, dtype=TO_TORCH[element.dtype], device=self._device)

    def product_of_halves(self, a: torch.Tensor, b: torch.Tensor) -> Callable[..., torch.Tensor] | None:
        return FP32_PRODUCT.run if FP32_PRODUCT.takes(a, b) else None


IMPLEMENTATIONS: dict[str, Compute[torch.Tensor]] = {
    "cast": lambda tensors, params: cast(Torch(tensors[0].device), tensors, params),
    "matmul": lambda tensors, params: matmul(Torch(tensors[0].device), tensors, params),
}
