"""Gives a decoder the faster forms that suit its device. Each must pass the self-check, or is left out."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tensorpier_server.backends import background, device_runs, self_check
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.backends.torch.fast_paths import RECORDERS
from tensorpier_server.backends.transformers.decoding import kernel_check
from tensorpier_server.backends.transformers.decoding.packed_model import PackedModel
from tensorpier_server.backends.transformers.decoding.probe import Probe
from tensorpier_server.backends.transformers.decoding.step import Step
from tensorpier_server.backends.transformers.linears import PrepackedLinears
from tensorpier_server.devices.capture_mode import capture_lock
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.device import FatalDeviceError
from tensorpier_server.spec.load_specs import ModelOptions

KERNEL_DEVICES, PREPACKING_DEVICES = {"cuda"}, {"cpu"}
_PREPACKED, _KERNEL, _COMPILED, _GRAPHS = "prepacked weights", "the attention kernel", "compiled layers", "CUDA graphs"
_RECOMPILES = 256  # torch counts them by function, and transformers wraps every family's layers in the same one

log = logging.getLogger(__name__)


class FastPaths:
    """`logits` runs a step in the fastest form that has passed. `passed` names those that have."""

    def __init__(self, packed: PackedModel, probe: Probe, options: ModelOptions, pages: int, table_pages: int) -> None:
        self._packed, self._probe, self._label, self._pages = packed, probe, options.label, pages
        self.logits: Callable[[Step], Tensor] = packed.logits
        self.graph_bytes = 0
        self.passed: list[str] = []
        kind = packed.device.type
        if kind in PREPACKING_DEVICES:
            with self._trying(_PREPACKED):
                self._prepack()
        if kind in KERNEL_DEVICES:
            with self._trying(_KERNEL):
                self._use_kernel()
        if options.compile and kind in PREPACKING_DEVICES:
            log.warning("%s is not compiled: on a CPU, prepacked weights gain more, and rule it out", self._label)
        elif options.compile:
            with self._trying(_COMPILED):
                self._compile()
        if options.cuda_graphs and kind in RECORDERS and _KERNEL in self.passed:
            background.submit(partial(self._capture, table_pages))
            background.wait()
            self._check()  # a failed capture must have left the model and the device sound

    @contextlib.contextmanager
    def _trying(self, form: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if isinstance(fault := device_fault(failure), FatalDeviceError):
                raise fault from failure
            log.warning("%s runs without %s, which failed the self-check: %s", self._label, form, first_line(failure))
        else:
            self.passed.append(form)

    def _check(self) -> None:
        self._probe.check(self.logits, self._pages)

    def _prepack(self) -> None:
        linears = PrepackedLinears(self._packed.model)
        try:
            linears.apply()
            self._check()
        except Exception:
            linears.undo()
            raise

    def _use_kernel(self) -> None:
        from tensorpier_server.backends.transformers.decoding import tiled_plan  # only CUDA's torch comes with triton

        packed, plain = self._packed, self._packed.new_plan
        tiled = partial(tiled_plan.TiledPlan.of, prompt_tile_tokens=tiled_plan.prompt_tile_tokens(packed.layers))
        for layer in {layer.kind: layer for layer in packed.layers}.values():
            kernel_check.check(tiled, layer, packed.device)
        packed.new_plan = tiled
        try:
            self._check()
        except Exception:
            packed.new_plan = plain
            raise

    def _compile(self) -> None:
        """The layers share their compiled code, so a deep model takes no longer than a shallow one."""
        dynamo: Any = torch._dynamo
        modules = self._packed.model.modules()
        forwards = {layer: layer.forward for layer in modules if isinstance(layer, GradientCheckpointingLayer)}
        if not forwards:
            raise TypeError("its layers are not of transformers' usual class")
        # These layers will refer to themselves, which would keep an unloaded model's memory.
        restore = weakref.finalize(self._packed, _restore, list(forwards))
        try:
            for layer, forward in forwards.items():
                layer.forward = torch.compile(forward, dynamic=True)
            # The compiler times kernels, and for that waits for the whole device.
            with capture_lock, dynamo.config.patch(recompile_limit=_RECOMPILES):
                self._check()
        except Exception:
            restore()
            raise
        for layer, forward in forwards.items():  # from here on, a shape with no code runs eagerly and holds up nobody
            layer.forward = dynamo.run(forward)

    def _capture(self, table_pages: int) -> None:
        from tensorpier_server.backends.transformers.decoding.graphs import DecodeGraphs

        device = self._packed.device
        with self._trying(_GRAPHS), device_runs.on_background_stream(device):
            graphs = DecodeGraphs(self._packed, self._pages, table_pages, RECORDERS[device.type])
            graphs.capture(self._probe, self._label)
            if not graphs.buckets:
                raise self_check.Mismatch("no bucket has a graph")
            self._probe.check(graphs.logits, self._pages)  # between eager steps, and with all graphs in their pool
            self.logits, self.graph_bytes = graphs.logits, graphs.size


def _restore(layers: list[Any]) -> None:
    for layer in layers:
        vars(layer).pop("forward", None)
