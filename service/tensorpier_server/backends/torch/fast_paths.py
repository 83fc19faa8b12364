"""Prepares a program's fast paths, checks each against the plain run, and holds those that passed."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from tensorpier.protocol.element_types import ElementType
from tensorpier_server.backends import background, device_runs, self_check
from tensorpier_server.backends.cuda_graphs import BucketGraphs, Recorder
from tensorpier_server.backends.device_runs import DeviceRun
from tensorpier_server.backends.torch import compile_cache, effects, nodes, rewrites
from tensorpier_server.backends.torch.compile_cache import CompileJob
from tensorpier_server.backends.torch.compiled import CompiledProgram
from tensorpier_server.backends.torch.cuda_recorder import CudaRecorder
from tensorpier_server.backends.torch.eager import EagerProgram
from tensorpier_server.backends.torch.failures import first_line
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.backends.torch.rewrites import Rewrites
from tensorpier_server.devices.torch_types import FROM_TORCH
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.shape_rules import Shapes, evaluate

RECORDERS: dict[str, Callable[[DeviceRun], Recorder]] = {"cuda": CudaRecorder}
# torch's plug-ins for other devices have layouts of their own, and AOTInductor has no code for them.
_TUNED_DEVICES = ("cpu", "cuda")

log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    """A compiled program that has passed the self-check."""

    program: CompiledProgram
    takes_one_row: bool  # torch traces no size under 2, so a batch of 1 is checked apart

    def takes(self, shapes: Shapes) -> bool:
        has_one_row = any(shape[:1] == (1,) for shape in shapes.values())
        return (self.takes_one_row or not has_one_row) and self.program.takes(shapes)


class Forms(NamedTuple):
    """The ways in which a program can run at one moment. A run tries the last first."""

    eager: EagerProgram
    compiled: Compiled | None = None
    graphs: BucketGraphs | None = None


class FastPaths:
    """`forms` starts as the plain program, and is replaced as faster forms pass the self-check.

    Reduced precision is settled during the load, since it changes results. The rest happens in the background.
    """

    def __init__(
        self, interface: Interface, description: Description, file: ModelFile, options: ModelOptions, device: Device
    ) -> None:
        self._description, self._file, self._options, self._device = description, file, options, device
        self._torch_device = torch.device(device.torch_device or "cpu")
        self._sizes = interface.sizes
        self._label = options.label
        self.forms = Forms(EagerProgram(interface, self._torch_device, Rewrites()))
        # The bytes of the largest tensor, and the seconds, of the largest run so far on the CPU.
        self.largest_run = (0, 0.0)

        module = interface.module
        if not interface.inputs or any(
            not isinstance(node.meta["val"], torch.Tensor) for node in interface.inputs.values()
        ):
            why_plain = "it takes integers, or no inputs"
        else:
            why_plain = effects.why_not_checkable(module)
        self._why_no_graphs = why_plain or effects.why_not_replayable(module)
        tuned = self._torch_device.type in _TUNED_DEVICES
        why_uncompiled = (
            why_plain or effects.why_not_compilable(module) or "" if tuned else "its device has no compiler"
        )
        self._compiles = options.compile and not why_uncompiled
        if options.compile and why_uncompiled:
            log.warning("%s is not compiled: %s", self._label, why_uncompiled)
        if options.precision and why_plain:
            log.warning("%s runs without %s: %s", self._label, options.precision, why_plain)
        if self._wants_graphs and self._why_no_graphs:
            log.info("%s runs without CUDA graphs: %s", self._label, self._why_no_graphs)
        if why_plain:
            return

        types = {getattr(node.meta.get("val"), "dtype", None) for node in nodes.calls(module)}
        self._elements = [ElementType.of(FROM_TORCH[each]) for each in types if each in FROM_TORCH]
        # On a GPU it pays only through tensor cores, which exact FP32 does not use.
        exact = device.is_accelerator and device.exact_fp32 and not options.precision
        channels_last = tuned and not exact and rewrites.suits_channels_last(module)
        for wanted in dict.fromkeys(Rewrites(layout, options.precision) for layout in (channels_last, False)):
            if wanted.precision and self._try_rewrites(interface, wanted):
                channels_last = False
                break
        if self._torch_device.type == "cuda":  # the background thread's stream must find the weights in place
            torch.cuda.current_stream().synchronize()
        self._serve(self.forms.eager)
        # Held only until then, since it holds the weights as they were exported.
        self._to_lay_out = interface if channels_last else None
        if channels_last or self._compiles:
            background.submit(partial(background.call_if_alive, weakref.WeakMethod(self._go_on)))

    @property
    def weight_bytes(self) -> int:
        """In the precision that it serves. Compiled code will hold a second copy."""
        storages = [each.untyped_storage() for each in self.forms.eager.arguments if isinstance(each, torch.Tensor)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) * (1 + self._compiles)

    @property
    def _wants_graphs(self) -> bool:
        return self._options.cuda_graphs and self._device.on_torch and self._torch_device.type in RECORDERS

    def _go_on(self) -> None:
        interface, self._to_lay_out = self._to_lay_out, None
        if interface is not None:
            with device_runs.on_background_stream(self._torch_device):
                if self._try_rewrites(interface, Rewrites(channels_last=True)):
                    self._serve(self.forms.eager)
        if self._compiles:
            job = CompileJob(self._label, self._file, self.forms.eager.rewrites, self._device)
            threading.Thread(target=_compile, args=(job, weakref.WeakMethod(self._try_compiled)), daemon=True).start()

    def _try_rewrites(self, interface: Interface, wanted: Rewrites) -> bool:
        try:
            with torch.inference_mode():
                program = EagerProgram(interface, self._torch_device, wanted)
                error = self._check(program, self._sizes.probe_shapes(), wanted)
        except Exception as failure:
            log.warning("%s runs without %s, which failed the self-check: %s", self._label, wanted, first_line(failure))
            return False
        log.info("%s runs with %s; its error on a probe is %.1g", self._label, wanted, error)
        self.forms = self.forms._replace(eager=program)
        return True

    def _try_compiled(self, program: CompiledProgram, origin: str) -> None:
        eager = self.forms.eager
        with device_runs.on_background_stream(self._torch_device):
            try:
                shapes = list(filter(program.takes, self._sizes.probe_shapes()))
                if not shapes:
                    raise self_check.Mismatch(f"its code needs {program.assumed.condition}")
                error = self._check(self._timed(program), shapes, eager.rewrites)
            except Exception as failure:
                log.warning(
                    "%s is not compiled, since that failed the self-check: %s", self._label, first_line(failure)
                )
                return
            takes_one_row = True
            if (one_row := self._sizes.example(1)) and program.takes(one_row):
                try:
                    self._check(program, [shapes[0], one_row], eager.rewrites)
                except Exception as failure:
                    takes_one_row = False
                    log.info("%s runs batches of 1 uncompiled: %s", self._label, first_line(failure))
        self._serve(eager, Compiled(program, takes_one_row))
        log.info("%s runs compiled (%s); its error on a probe is %.1g", self._label, origin, error)

    def _check(self, fast: DeviceRun, shapes: list[Shapes], applied: Rewrites) -> float:
        largest = max(evaluate(self._sizes.largest_tensor, each) for each in shapes)
        if largest > self._device.run_memory:
            raise MemoryError(f"a probe needs a tensor of {largest} bytes, which is over run_memory")
        signature = self._description.signature
        probes = [self_check.probe(signature, each, seed) for seed, each in enumerate([shapes[0], *shapes])]
        runs = (device_runs.from_host(run, self._torch_device) for run in (fast, self.forms.eager))
        return self_check.check(next(runs), next(runs), probes, self._tolerance(applied))

    def _timed(self, program: CompiledProgram) -> DeviceRun:
        def run(inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            began, outputs = time.perf_counter(), program(inputs)
            self.ran(evaluate(self._sizes.largest_tensor, _shapes_of(inputs)), time.perf_counter() - began)
            return outputs

        return run

    def ran(self, size: int, seconds: float) -> None:
        if size >= self.largest_run[0]:
            self.largest_run = (size, seconds)

    def _tolerance(self, applied: Rewrites) -> float:
        return self_check.tolerance(applied.precision, *self._elements)

    def _serve(self, eager: EagerProgram, compiled: Compiled | None = None) -> None:
        graphs = None
        if self._wants_graphs and not self._why_no_graphs:
            new_recorder = partial(RECORDERS[self._torch_device.type], partial(_run_fastest, eager, compiled))
            tolerance = self._tolerance(eager.rewrites)
            graphs = BucketGraphs(self._description, self._options, self._device, new_recorder, eager, tolerance)
        self.forms = Forms(eager, compiled, graphs)


def _shapes_of(inputs: Mapping[str, torch.Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in inputs.items()}


def _run_fastest(
    eager: EagerProgram, compiled: Compiled | None, inputs: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    return compiled.program(inputs) if compiled and compiled.takes(_shapes_of(inputs)) else eager(inputs)


def _compile(job: CompileJob, adopt: "weakref.WeakMethod[Callable[..., None]]") -> None:
    """On a thread of its own, which does not keep the model loaded."""
    try:
        torch_device = torch.device(job.device.torch_device or "cpu")
        torch.get_device_module(torch_device.type).set_device(torch_device)
        background.submit(
            partial(background.call_if_alive, adopt, *compile_cache.obtain(job, lambda: adopt() is not None))
        )
    except Exception as failure:
        if adopt() is not None:
            log.warning("%s is not compiled: %s", job.label, first_line(failure))
