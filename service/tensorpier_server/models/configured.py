"""A model's file under its config: the recipe that the worker follows, and the runner that renames and reshapes."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorpier_server.models.config_tensors import Links, Listing
from tensorpier_server.models.description import PYTORCH, Description
from tensorpier_server.models.onnx_file import OnnxFile
from tensorpier_server.models.torch_file import TorchFile
from tensorpier_server.models.warmup import Sample, Warmup
from tensorpier_server.targets import Device, DeviceTensors, Runner, Scope

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configured:
    label: str
    file: OnnxFile | TorchFile
    listing: Listing
    samples: Sequence[Sample]
    max_run_seconds: float

    def load(self, device: Device) -> tuple[Runner, Description]:
        runner, description = self.file.load(device)
        signature, links = self.listing.fit(description.signature, by_position=description.engine == PYTORCH)
        description = description._replace(signature=signature)
        if links.inputs or links.outputs:
            runner, description = _Linked(runner, links), description._replace(links=links)
        if self.samples:
            began = time.monotonic()
            Warmup(self.samples, self.listing, self.max_run_seconds).run(runner, signature, device)
            names = ", ".join(f"{sample.label} x {sample.runs}" for sample in self.samples)
            log.info("%s is warmed up on %s in %.3f s: %s", self.label, device.name, time.monotonic() - began, names)
        return runner, description


class _Linked:
    """Merging, slicing and resident tensors all stay outside it, where tensors have the shapes that clients see."""

    def __init__(self, runner: Runner, links: Links) -> None:
        self.on_device = runner.on_device
        self._runner = runner
        self._links = links

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors:
        own_inputs = {}
        for name, tensor in inputs.items():
            own_name, shape = self._links.own_input(name, tensor.shape)
            own_inputs[own_name] = tensor.reshape(shape)
        links = self._links.outputs
        names = {links[name].own_name if name in links else name: name for name in outputs}
        results = {}
        for own_name, tensor in self._runner.run(own_inputs, tuple(names), params, scope).items():
            name = names.get(own_name, own_name)  # the items of a sequence have names of their own
            reshape = links[name].reshape if name in links else None
            results[name] = tensor if reshape is None else tensor.reshape(reshape.of(f"output {name!r}", tensor.shape))
        return results

    def trim(self) -> None:
        self._runner.trim()
