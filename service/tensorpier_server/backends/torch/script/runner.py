"""Runs a TorchScript model. Both lanes may be in one runner at once."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.jit._fuser import optimized_execution

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Shape
from tensorpier_server.backends import cuda_graphs
from tensorpier_server.backends.device_runs import to_numpy, to_torch
from tensorpier_server.backends.torch.failures import REFUSALS, apart_from_captures
from tensorpier_server.backends.torch.script import graph, outputs
from tensorpier_server.backends.torch.script.inputs import Arguments
from tensorpier_server.backends.torch.script.state import RunState
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.signature import FREE, TensorSpec
from tensorpier_server.spec.tensors import DeviceTensors

# The interpreter's message quotes the model's source, with its author's paths, before it gives the reason.
_REASON = re.compile(r"^[\w.]*(Error|Exception)\w*: (.*)", re.MULTILINE)
_LONGEST_REASON = 400
_NO_KERNEL = re.compile(r"Could not run '\S+' with arguments from|not implemented for '")


class ScriptRunner:
    """The `Runner` of a TorchScript model. Its loader sets `outputs` and `on_device` before the first `run`."""

    def __init__(self, module: Any, arguments: Arguments, inference_mode: bool, device: Device) -> None:
        self.on_device = False
        self.outputs: Mapping[str, TensorSpec] = {}  # as the config has them, for what has no shape of its own
        self.by_own_names = False  # the config does not list the outputs
        self._device, self._place = device, torch.device(device.torch_device or "cpu")
        self._arguments = arguments
        self._mode = torch.inference_mode if inference_mode else torch.no_grad
        forward = graph.forward_graph(module, self._place)
        self.state = RunState(module, forward)
        self._function = graph.stoppable_function(forward)

    def run(self, inputs: DeviceTensors, wanted: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        result = self.call(inputs, scope.interrupt)
        parts = outputs.parts_of(result) if self.by_own_names else outputs.select(result, list(self.outputs))
        return {name: self._output(self.outputs[name], parts.get(name)) for name in wanted}

    def call(self, inputs: DeviceTensors, interrupt: Interrupt) -> object:
        """What `forward` returns."""
        stop = np.zeros((), np.bool_)
        interrupt.on_request(lambda: stop.fill(True))
        try:
            return cuda_graphs.with_room(self._device, apart_from_captures, self._call, inputs, torch.from_numpy(stop))
        except UnicodeDecodeError:
            raise Cause.BAD_REQUEST.error(
                "the model made a string that is not UTF-8, which torch cannot hand over"
            ) from None
        except (torch.jit.Error, *REFUSALS) as failure:
            raise Cause.TIMEOUT.error("it was interrupted") if stop else self._translate(failure) from None

    def trim(self) -> None:
        """It keeps no working memory."""

    def _call(self, inputs: DeviceTensors, stop: torch.Tensor) -> object:
        # The optimising executor stalls later runs to compile, at each new shape, and nothing checks what it makes.
        with self._mode(), optimized_execution(False):
            own = {name: self._own_copy(tensor) for name, tensor in inputs.items()}
            return self._function(self.state.for_a_run(), *self._arguments.filled(own), stop)

    def _own_copy(self, tensor: Any) -> Any:
        """The model may write to it, and it may be a resident tensor."""
        if isinstance(tensor, np.ndarray):
            if tensor.dtype.hasobject:
                return tensor
            tensor = to_torch(tensor)
        return tensor.to(self._place, copy=True)

    def _output(self, spec: TensorSpec, part: object) -> Any:
        tensor = outputs.as_tensor(spec.name, part, spec.element)
        if spec.shape is not None and not (isinstance(part, torch.Tensor) and part.ndim):
            tensor = tensor.reshape(_as_listed(tuple(tensor.shape), spec.shape))
        if not isinstance(tensor, torch.Tensor):
            return tensor
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return tensor.to(self._place) if self.on_device else to_numpy(tensor.cpu())

    def _translate(self, failure: Exception) -> Exception:
        found = list(_REASON.finditer(text := str(failure)))
        reason = (found[-1][2] if found else text.strip().partition("\n")[0])[:_LONGEST_REASON]
        # What the model raises itself can quote a tenant's strings, and says nothing of the device.
        if not isinstance(failure, torch.jit.Error):
            fault = device_fault(RuntimeError(reason))
            if isinstance(fault, OdlaError) or (fault is not None and self._device.is_accelerator):
                return fault
            if _NO_KERNEL.search(reason):
                return Cause.NOT_OFFERED.error(f"the model cannot run on this device: {reason}")
        return Cause.BAD_REQUEST.error(f"the model failed: {reason or type(failure).__name__}")


def _as_listed(shape: Shape, listed: Shape) -> Shape:
    """The config's shape, if a scalar or a flat list can be given it. Otherwise its own."""
    count, fixed = math.prod(shape), abs(math.prod(listed))
    if len(shape) > 1 or not fixed or count % fixed or (count != fixed and FREE not in listed):
        return shape
    free = iter([count // fixed])
    return tuple(next(free, 1) if size == FREE else size for size in listed)
