"""A program that runs node by node, from weights that are already on the device."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from tensorpier_server.backends.device_runs import INDEX_FLAGS
from tensorpier_server.backends.torch import autocast_blocks, checkpoints, effects, index_guards, nodes, rewrites
from tensorpier_server.backends.torch.checkpoints import Progress
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.backends.torch.rewrites import Rewrites
from tensorpier_server.devices.torch_types import TO_TORCH
from tensorpier_server.spec.runners import Interrupt


class EagerProgram:
    """A guarded, and perhaps rewritten, copy of an exported graph. Runs share nothing that they can write."""

    def __init__(self, interface: Interface, device: torch.device, applied: Rewrites, stoppable: bool = True) -> None:
        self.rewrites = applied
        self._device = device
        self._module = module = copy.deepcopy(interface.module)
        slots = nodes.placeholders(module)
        copies = dict(zip(nodes.placeholders(interface.module), slots, strict=True))
        inputs = {name: copies[node] for name, node in interface.inputs.items()}
        written = effects.written_placeholders(module)
        weights = {copies[node]: value for node, value in interface.fixed.items()}
        origins = nodes.origins(module, inputs)

        if applied.channels_last:
            rewrites.to_channels_last(module, weights)
        if applied.precision:
            rewrites.to_precision(module, weights, rewrites.DTYPES[applied.precision], device)
        if any(applied):
            rewrites.drop_layout_asserts(module)
        self.guards = index_guards.add_guards(module, inputs)
        autocast_blocks.port(module, interface.exported_on, device.type)
        # For each position that `Progress` reports: the node's name, and the inputs that feed it.
        self.nodes = [
            (node.name, (origins[node].names() if node in origins else []) or list(inputs))
            for node in (checkpoints.add_checkpoints(module) if stoppable else [])
        ]
        for part in module.modules():
            if isinstance(part, GraphModule):
                part.recompile()

        self.arguments = [weights.get(node) for node in slots]  # None where an input goes
        self._input_slots = {name: slots.index(node) for name, node in inputs.items()}
        self._written_slots = [slots.index(node) for node in written]
        self._outputs = {
            name: (position, TO_TORCH[interface.signature.outputs[name].element.dtype])
            for name, position in interface.outputs.items()
        }

    def __call__(self, inputs: Mapping[str, Any], progress: Progress | None = None) -> dict[str, torch.Tensor]:
        checkpoints.current.set(progress or Progress(Interrupt()))
        return self.compute(self.arguments, inputs)

    def compute(self, weights: list[Any], inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """`weights` stands for `arguments`, so that a compiler can trace them as constants."""
        arguments = weights.copy()
        for name, slot in self._input_slots.items():
            arguments[slot] = inputs[name]
        for slot in self._written_slots:
            if isinstance(value := arguments[slot], torch.Tensor):
                arguments[slot] = value.clone()
        flags: dict[int, torch.Tensor] = {}
        index_guards.flags.set(flags)
        with self._autocast():
            # Calling the module itself would print a traceback for each refusal.
            results = self._module.forward(*arguments)
        outputs = {name: self._as_tensor(results[position], dtype) for name, (position, dtype) in self._outputs.items()}
        if flags:
            unreached = None if len(flags) == len(self.guards) else self._as_tensor(False, torch.bool)
            outputs[INDEX_FLAGS] = torch.stack([flags.get(number, unreached) for number in range(len(self.guards))])  # type: ignore[misc]
            flags.clear()  # the thread would keep them, and with them a graph's memory
        return outputs

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.rewrites.precision is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, rewrites.DTYPES[self.rewrites.precision], cache_enabled=False)

    def _as_tensor(self, result: Any, dtype: torch.dtype) -> torch.Tensor:
        if not isinstance(result, torch.Tensor):
            return torch.full((), result, dtype=dtype, device=self._device)
        return result.to(dtype).contiguous() if any(self.rewrites) else result
