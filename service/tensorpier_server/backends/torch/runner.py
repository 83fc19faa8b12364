"""Runs an exported program. Runs share nothing that they can write, so both lanes may be in one at once."""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.backends.torch import checkpoints, effects, nodes
from tensorpier_server.backends.torch.archive import first_line
from tensorpier_server.backends.torch.checkpoints import Progress
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.backends.torch.replays import CudaRecorder, Replays
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.devices.torch_types import FROM_TORCH, TO_TORCH, bytes_of
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.runners import Interrupt, Scope
from tensorpier_server.spec.shape_rules import evaluate
from tensorpier_server.spec.tensors import DeviceTensors

# The CUDA graphs of one model may hold this part of `run_memory`.
_GRAPHS_SHARE = 1 / 8
_RECORDERS = {"cuda": CudaRecorder}
_REFUSALS = (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError)

# Whatever a program writes to is copied first.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)

log = logging.getLogger(__name__)


class ProgramRunner:
    def __init__(self, interface: Interface, device: Device, cuda_graphs: bool) -> None:
        self.on_device = device.on_torch
        if not self.on_device:
            torch.set_num_threads(device.threads)
        self._device = torch.device(device.torch_device or "cpu")
        self._new_event = torch.get_device_module(self._device.type).Event if device.is_accelerator else None
        self._run_memory = device.run_memory
        self._interface = interface
        self._numbers = {name for name, node in interface.inputs.items() if isinstance(node.meta["val"], torch.SymInt)}

        module = interface.module
        slots = {node: slot for slot, node in enumerate(nodes.placeholders(module))}
        self._arguments = [self._placed(interface.fixed.get(node)) for node in slots]
        self._input_slots = [slots[node] for node in interface.inputs.values()]
        self._written_slots = [slots[node] for node in effects.written_placeholders(module)]
        why_eager = "it takes integers" if self._numbers else effects.why_not_replayable(module)
        self._nodes = checkpoints.add_checkpoints(module)
        self._replays = None
        if cuda_graphs and (recorder := _RECORDERS.get(self._device.type)):
            if why_eager:
                log.info("a model runs without CUDA graphs: %s", why_eager)
            else:
                room = int(_GRAPHS_SHARE * device.run_memory)
                self._replays = Replays(recorder(), len(self._nodes), room)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        given = {name: self._argument(name, inputs[name]) for name in self._interface.inputs}
        self._check_shapes({name: (each,) if name in self._numbers else each.shape for name, each in given.items()})
        progress = Progress(scope.interrupt, self._new_event)
        eager, arguments = partial(self._compute, progress), list(given.values())
        try:
            with torch.inference_mode():
                if self._replays is None:
                    results = eager(arguments)
                else:
                    results = self._replays.run(eager, partial(self._compute, Progress(Interrupt())), arguments)
        except _REFUSALS as failure:
            raise self._translate(failure, progress) from None
        named = dict(zip(self._interface.outputs, results, strict=True))
        return {name: named[name] if self.on_device else _to_numpy(named[name]) for name in outputs}

    def trim(self) -> None:
        if self._replays is not None:
            self._replays.drop()

    def _placed(self, value: object) -> object:
        return value.detach().to(self._device) if isinstance(value, torch.Tensor) else value

    def _argument(self, name: str, given: Any) -> Any:
        if name in self._numbers:
            return int(given)
        return given if self.on_device else _to_torch(given)

    def _check_shapes(self, shapes: dict[str, Any]) -> None:
        """The server has checked each request, but not what merging and padding made of them."""
        sizes = self._interface.sizes
        sizes.rules.check("the model", shapes)
        if (size := evaluate(sizes.largest_tensor, shapes)) > self._run_memory:
            raise Cause.TOO_LARGE.error(
                f"the run needs a tensor of {size} bytes, and may take {self._run_memory} in all (run_memory)"
            )

    def _compute(self, progress: Progress, inputs: Sequence[Any]) -> list[torch.Tensor]:
        arguments = self._arguments.copy()
        for slot, value in zip(self._input_slots, inputs, strict=True):
            arguments[slot] = value
        for slot in self._written_slots:
            if isinstance(value := arguments[slot], torch.Tensor):
                arguments[slot] = value.clone()
        checkpoints.current.set(progress)
        # Calling the module itself would print a traceback for each refusal.
        results = self._interface.module.forward(*arguments)
        return [self._as_tensor(name, results[position]) for name, position in self._interface.outputs.items()]

    def _as_tensor(self, name: str, result: Any) -> torch.Tensor:
        if isinstance(result, torch.Tensor):
            return result
        dtype = TO_TORCH[self._interface.signature.outputs[name].element.dtype]
        return torch.full((), result, dtype=dtype, device=self._device)

    def _translate(self, failure: Exception, progress: Progress) -> Exception:
        if (fault := device_fault(failure)) is not None:
            return fault
        if progress.reached < 0:
            return failure
        node = self._nodes[progress.reached]
        if isinstance(failure, NotImplementedError):
            return Cause.NOT_OFFERED.error(f"node {node.name!r} cannot run on this device: {first_line(failure)}")
        sources = _ancestors(node)
        inputs = self._interface.inputs
        names = ", ".join(map(repr, [name for name in inputs if inputs[name] in sources] or inputs))
        return Cause.BAD_REQUEST.error(f"node {node.name!r} failed on input {names}: {first_line(failure)}")


def _ancestors(node: Node) -> set[Node]:
    found, pending = set(), [node]
    while pending:
        fresh = [source for source in pending.pop().all_input_nodes if source not in found]
        found.update(fresh)
        pending += fresh
    return found


def _to_torch(array: Array) -> torch.Tensor:
    dtype = TO_TORCH[array.dtype]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    flat = np.require(array, requirements=["C", "ALIGNED"]).reshape(-1)
    return torch.from_numpy(flat.view(np.uint8)).view(dtype).reshape(array.shape)


def _to_numpy(tensor: torch.Tensor) -> Array:
    dtype = FROM_TORCH[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return bytes_of(tensor.resolve_conj().resolve_neg().contiguous()).numpy().view(dtype).reshape(tensor.shape)
