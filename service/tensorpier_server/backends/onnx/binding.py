"""Hands torch's tensors to ONNX Runtime where they lie. Only workers on a torch device import this."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import onnx
import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, element_count
from tensorpier_server.backends.onnx.providers import Provider, index_of
from tensorpier_server.devices.capture_mode import capture_lock
from tensorpier_server.devices.torch_types import TO_TORCH
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import DeviceTensors

# Only the latest releases pass these through DLPack.
_FP8 = (ElementType.FP8E4M3, ElementType.FP8E5M2)
# torch hands out 32 streams in rotation. Sessions take theirs once and together, so that none is also a lane's.
SHARED_STREAMS, GRAPH_STREAMS = 6, 10
_sessions = itertools.count()


def shared_stream(device: Device) -> Any:
    with capture_lock:  # models load side by side
        return session_streams(device)[next(_sessions) % SHARED_STREAMS]


@cache
def session_streams(device: Device) -> list[Any]:
    place = torch.device(str(device.torch_device))
    api: Any = torch.get_device_module(place.type)
    return [api.Stream() if place.type == "cpu" else api.Stream(place) for _ in range(SHARED_STREAMS + GRAPH_STREAMS)]


class BoundSession:
    """A session's I/O binding. Given the session's stream, a run only queues work, in order with the current stream."""

    def __init__(
        self,
        session: Any,
        signature: Signature,
        provider: Provider,
        device: Device,
        stream: Any,
        copy_out: Callable[[Any, ElementType], Array],
    ) -> None:
        self._session = session
        self._outputs = signature.outputs
        self._stream = stream
        self._copy_out = copy_out
        self._device = torch.device(str(device.torch_device))
        self._api: Any = torch.get_device_module(self._device.type)
        self._memory = (provider.binds_to, index_of(device))
        self._types = {
            name: int(onnx.helper.np_dtype_to_tensor_dtype(spec.element.dtype))
            for name, spec in (*signature.inputs.items(), *signature.outputs.items())
        }
        self._shared = {
            name for name, spec in signature.outputs.items() if provider.shares_outputs and spec.element not in _FP8
        }
        # An input that a CPU node reads is copied to the host as it is bound, and not in order with any stream.
        self.only_queues = (
            stream is not None
            and len(self._shared) == len(self._outputs)
            and all(not each or each.name.lower() == provider.binds_to for each in session.get_input_memory_infos())
        )
        # An empty tensor has no address, and ONNX Runtime wants one.
        self._nothing = torch.empty(1, dtype=torch.int64, device=self._device)

    def run(self, inputs: Mapping[str, torch.Tensor], outputs: tuple[str, ...], options: Any) -> DeviceTensors:
        tensors = {name: tensor.contiguous() for name, tensor in inputs.items()}
        if not self.only_queues:
            written = self._api.Event()
            written.record()
            written.synchronize()
        binding = self.bind(tensors, {})
        for name in outputs:
            binding.bind_output(name, *(self._memory if name in self._shared else ("cpu", 0)))
        with self.in_order() if self.only_queues else contextlib.nullcontext():
            self.launcher(binding, options)()
        results: DeviceTensors = dict(zip(outputs, map(self._take, outputs, binding.get_outputs()), strict=True))
        if not self.only_queues:
            return results
        # The arena gives a result's memory to the session's next run as soon as we drop it, though the current stream
        # may not have read it yet. So that stream copies it now, and the session's stream waits for the copy.
        copies = {name: tensor.clone() for name, tensor in results.items()}
        self._stream.wait_stream(self._api.current_stream())
        return copies

    def bind(self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]) -> Any:
        """The tensors must be contiguous, and the caller keeps them alive."""
        binding = self._session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                address = (tensor if tensor.numel() else self._nothing).data_ptr()
                bind(name, *self._memory, self._types[name], tuple(tensor.shape), address)
        return binding

    def launcher(self, binding: Any, options: Any) -> Callable[[], None]:
        if self.only_queues:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return partial(self._session.run_with_iobinding, binding, options)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """The session's work inside follows the current stream's, and precedes any that frees or reuses its inputs."""
        current = self._api.current_stream()
        self._stream.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(self._stream)

    @staticmethod
    def check_later(tensor: torch.Tensor | Array, check: Callable[[Array], None], scope: Scope) -> None:
        """Starts copying the tensor to the host, and has the scope check it once the device has finished."""
        on_host = torch.as_tensor(tensor).to("cpu", non_blocking=True)
        scope.checks.append(lambda: check(on_host.numpy()))

    def _take(self, name: str, value: Any) -> torch.Tensor | Array:
        element = self._outputs[name].element
        if name not in self._shared:
            return self._copy_out(value, element)
        dtype = TO_TORCH[element.dtype]
        if not element_count(f"output {name!r}", value.shape()):
            return torch.empty(value.shape(), dtype=dtype, device=self._device)
        # Older releases give booleans as bytes.
        return torch.from_dlpack(value._ortvalue.to_dlpack()).view(dtype)  # type: ignore[attr-defined]
