"""Hands torch's tensors to ONNX Runtime where they lie. Only workers on the torch backend import this."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, element_count
from tensorpier_server.backends.onnx.providers import Provider, index_of
from tensorpier_server.devices.torch_types import TO_TORCH
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import DeviceTensors

# Only the latest releases pass these through DLPack.
_FP8 = (ElementType.FP8E4M3, ElementType.FP8E5M2)


class BoundSession:
    def __init__(
        self,
        session: Any,
        signature: Signature,
        provider: Provider,
        device: Device,
        copy_out: Callable[[Any, ElementType], Array],
    ) -> None:
        self._session = session
        self._outputs = signature.outputs
        self._copy_out = copy_out
        self._device = torch.device(str(device.torch_device))
        self._new_event = torch.get_device_module(self._device.type).Event
        self._memory = (provider.binds_to, index_of(device))
        self._types = {
            name: int(onnx.helper.np_dtype_to_tensor_dtype(spec.element.dtype))
            for name, spec in signature.inputs.items()
        }
        self._shared = {
            name for name, spec in signature.outputs.items() if provider.shares_outputs and spec.element not in _FP8
        }
        # An empty tensor has no address, and ONNX Runtime wants one.
        self._nothing = torch.empty(1, dtype=torch.int64, device=self._device)

    def run(self, inputs: Mapping[str, torch.Tensor], outputs: tuple[str, ...], options: Any) -> DeviceTensors:
        binding = self._session.io_binding()
        tensors = {name: tensor.contiguous() for name, tensor in inputs.items()}
        for name, tensor in tensors.items():
            address = (tensor if tensor.numel() else self._nothing).data_ptr()
            binding.bind_input(name, *self._memory, self._types[name], tuple(tensor.shape), address)
        for name in outputs:
            binding.bind_output(name, *(self._memory if name in self._shared else ("cpu", 0)))
        # ONNX Runtime reads on a stream of its own, and waits for that before it returns.
        written = self._new_event()
        written.record()
        written.synchronize()
        self._session.run_with_iobinding(binding, options)
        return dict(zip(outputs, map(self._take, outputs, binding.get_outputs()), strict=True))

    def _take(self, name: str, value: Any) -> torch.Tensor | Array:
        element = self._outputs[name].element
        if name not in self._shared:
            return self._copy_out(value, element)
        dtype = TO_TORCH[element.dtype]
        if not element_count(f"output {name!r}", value.shape()):
            return torch.empty(value.shape(), dtype=dtype, device=self._device)
        # Older releases give booleans as bytes.
        return torch.from_dlpack(value._ortvalue.to_dlpack()).view(dtype)  # type: ignore[attr-defined]
