"""Turns a load spec into a runner, through the backend that it names."""

import importlib
import logging
import time
from functools import partial
from typing import Any, cast

from tensorpier.protocol.errors import OdlaError
from tensorpier_server.devices.driver import Stream
from tensorpier_server.spec.backends import DEFAULT_BACKEND, Backend
from tensorpier_server.spec.config_tensors import Links
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import (
    BuiltinOpSpec,
    DeviceSupportQuery,
    LoadSpec,
    ModelOptions,
    ModelSpec,
    OnnxOpsSpec,
    UserOpSpec,
)
from tensorpier_server.spec.runners import BackendLoader, FinishLoad, Runner, Scope
from tensorpier_server.spec.tensors import DeviceTensors
from tensorpier_server.worker.warmup import Warmup

log = logging.getLogger(__name__)


def load(
    spec: LoadSpec, device: Device, stream: Stream, prepared: FinishLoad | None = None
) -> tuple[Runner | None, object]:
    """The runner, unless the spec only asks a question, and the answer for the engine's process."""
    match spec:
        case ModelSpec():
            load_model = prepared or partial(loader_of(spec.file.backend).load, spec.file, _options_of(spec), device)
            if device.on_torch:
                from tensorpier_server.backends.cuda_graphs import with_room

                return configure(spec, *with_room(device, load_model), device, stream)
            return configure(spec, *load_model(), device, stream)
        case DeviceSupportQuery(backend):
            try:
                loader_of(backend).check_device(device)
            except OdlaError as reason:
                return None, str(reason)
            return None, ""
        case _:
            return _load_op(spec, device)


def _load_op(spec: BuiltinOpSpec | UserOpSpec | OnnxOpsSpec, device: Device) -> tuple[Runner, object]:
    # Imported here, as the ops would be a third of a worker's start, which an upload's trial and a restart wait for.
    from tensorpier_server.worker import op_runners

    match spec:
        case BuiltinOpSpec():
            return op_runners.load_builtin(spec, device), None
        case UserOpSpec():
            return op_runners.load_user(spec, device)
        case OnnxOpsSpec():
            return op_runners.load_onnx(spec, device), None


def prepare(spec: LoadSpec, device: Device) -> FinishLoad | None:
    """A standby's part of a load. For a model, it returns the rest."""
    if isinstance(spec, ModelSpec):
        return loader_of(spec.file.backend).prepare(spec.file, _options_of(spec), device)
    if isinstance(spec, BuiltinOpSpec):
        _load_op(spec, device)  # its kernels stay loaded
    return None


def import_libraries(device: Device, runs_models: bool) -> None:
    """Those that a worker's first loads would wait for."""
    if runs_models:
        loader_of(DEFAULT_BACKEND)
    if device.on_torch:
        importlib.import_module("torch")


def _options_of(spec: ModelSpec) -> ModelOptions:
    return spec.options._replace(label=spec.label, listing=spec.listing, max_run_seconds=spec.max_run_seconds)


def loader_of(backend: Backend) -> BackendLoader:
    return cast(BackendLoader, importlib.import_module(f"tensorpier_server.backends.{backend.package}.loader"))


def configure(
    spec: ModelSpec, runner: Runner, description: Description, device: Device, stream: Stream
) -> tuple[Runner, Description]:
    """Applies a model's config to its runner: the names and shapes that clients see, and the warm-up."""
    by_position = description.backend.names_by_position
    signature, links = spec.listing.fit(description.signature, by_position, description.overrides)
    description = description._replace(signature=signature)
    if links.inputs or links.outputs:
        runner, description = _Linked(runner, links), description._replace(links=links)
    if spec.samples:
        began = time.monotonic()
        Warmup(spec.samples, spec.listing, spec.max_run_seconds).run(runner, signature, device, stream)
        names = ", ".join(f"{sample.label} x {sample.runs}" for sample in spec.samples)
        log.info("%s is warmed up on %s in %.3f s: %s", spec.label, device.name, time.monotonic() - began, names)
    return runner, description


class _Linked:
    """Renames and reshapes a runner's tensors as its config says. Batching sees only the clients' shapes."""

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
