"""Runs an exported program in the fastest form that it has. Both lanes may be in one runner at once."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.backends import cuda_graphs
from tensorpier_server.backends.device_runs import INDEX_FLAGS, to_numpy, to_torch
from tensorpier_server.backends.torch.checkpoints import Progress
from tensorpier_server.backends.torch.failures import REFUSALS, apart_from_captures, first_line
from tensorpier_server.backends.torch.fast_paths import FastPaths, Forms
from tensorpier_server.backends.torch.interface import Interface
from tensorpier_server.devices.torch_errors import device_fault
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.shape_rules import Shapes, evaluate
from tensorpier_server.spec.tensors import DeviceTensors

# On an accelerator, a run that makes a tensor this large may be long. It goes node by node and waits for the device as
# it goes, so that it can be stopped. Smaller runs are queued whole.
LONG_RUN_BYTES = 512 * 2**20
# On the CPU, a run is long if it is expected to take this share of `max_run_seconds`.
_LONG_RUN_SHARE = 1 / 4

log = logging.getLogger(__name__)


class ProgramRunner:
    """The `Runner` of a `.pt2` model."""

    def __init__(
        self, interface: Interface, description: Description, file: ModelFile, options: ModelOptions, device: Device
    ) -> None:
        self.on_device = device.on_torch
        if not self.on_device:
            torch.set_num_threads(device.threads)
        kind = torch.device(device.torch_device or "cpu").type
        self._new_event = torch.get_device_module(kind).Event if device.is_accelerator else None
        self._device, self._run_memory = device, device.run_memory
        self._long_seconds = _LONG_RUN_SHARE * options.max_run_seconds
        self._label = options.label
        self._inputs = tuple(interface.inputs)
        self._numbers = {name for name, node in interface.inputs.items() if isinstance(node.meta["val"], torch.SymInt)}
        self._rules, self._largest_tensor = interface.sizes.rules, interface.sizes.largest_tensor
        self._client_names: dict[str, str] = {}
        with contextlib.suppress(OdlaError):  # the load fails where the config is applied
            links = options.listing.fit(interface.signature, by_position=True)[1]
            self._client_names = {link.own_name: name for name, link in links.inputs.items()}
        self.fast_paths = FastPaths(interface, description, file, options, device)

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: None, scope: Scope) -> DeviceTensors:
        given = {name: self._argument(name, inputs[name]) for name in self._inputs}
        shapes = {name: (each,) if name in self._numbers else tuple(each.shape) for name, each in given.items()}
        size = self._check_shapes(shapes)
        forms, is_long = self.fast_paths.forms, self._is_long(size)
        progress = Progress(scope.interrupt, self._new_event if is_long else None)
        began = time.perf_counter()
        try:
            with torch.inference_mode():
                results = (
                    None if is_long or scope.interrupt.requested else self._run_whole(forms, given, shapes, outputs)
                )
                if results is None:
                    results = cuda_graphs.with_room(self._device, apart_from_captures, forms.eager, given, progress)
                flags = results[INDEX_FLAGS].to("cpu", non_blocking=True) if INDEX_FLAGS in results else None
        except REFUSALS as failure:
            raise self._translate(failure, forms, progress) from None
        self.fast_paths.ran(size, time.perf_counter() - began)
        # The check also keeps `forms`, whose weights the queued work reads, until the device has finished.
        scope.checks.append(partial(self._check_indices, forms, flags))
        return {name: results[name] if self.on_device else to_numpy(results[name]) for name in outputs}

    def trim(self) -> None:
        if (graphs := self.fast_paths.forms.graphs) is not None:
            graphs.trim()

    def _argument(self, name: str, given: Any) -> Any:
        if name in self._numbers:
            return int(given)
        return given if self.on_device else to_torch(given)

    def _check_shapes(self, shapes: Shapes) -> int:
        """The server has checked each request, but not their batch. Returns the bytes of the run's largest tensor."""
        self._rules.check("the model", shapes)
        size: int = evaluate(self._largest_tensor, shapes)
        if size > self._run_memory:
            raise Cause.TOO_LARGE.error(
                f"the run needs a tensor of {size} bytes, and may take {self._run_memory} in all (run_memory)"
            )
        return size

    def _is_long(self, size: int) -> bool:
        if self._new_event is not None:
            return size >= LONG_RUN_BYTES
        known_size, seconds = self.fast_paths.largest_run
        return seconds * size > self._long_seconds * max(1, known_size)

    def _run_whole(
        self, forms: Forms, inputs: Mapping[str, Any], shapes: Shapes, outputs: tuple[str, ...]
    ) -> dict[str, torch.Tensor] | None:
        """As a graph or as compiled code, neither of which can be stopped. None if the run must be eager."""
        try:
            if forms.graphs is not None and (results := forms.graphs.run(inputs, outputs)) is not None:
                return results
            if forms.compiled is not None and forms.compiled.takes(shapes):
                return forms.compiled.program(inputs)
        except RuntimeError as failure:  # the eager run succeeds, or says better what is wrong
            log.warning("%s runs a batch eagerly: %s", self._label, first_line(failure))
        return None

    def _check_indices(self, forms: Forms, flags: torch.Tensor | None) -> None:
        if flags is not None and True in (raised := flags.tolist()):
            guard = forms.eager.guards[raised.index(True)]
            axis = "" if guard.size is None else f": it is out of bounds for an axis of size {guard.size}"
            raise Cause.BAD_REQUEST.error(
                f"input {self._listed(guard.inputs)} gives an index out of range at node {guard.node!r}{axis}"
            )

    def _translate(self, failure: Exception, forms: Forms, progress: Progress) -> Exception:
        if (fault := device_fault(failure)) is not None:
            return fault
        if progress.reached < 0:
            return failure
        node, inputs = forms.eager.nodes[progress.reached]
        if isinstance(failure, NotImplementedError):
            return Cause.NOT_OFFERED.error(f"node {node!r} cannot run on this device: {first_line(failure)}")
        return Cause.BAD_REQUEST.error(f"node {node!r} failed on input {self._listed(inputs)}: {first_line(failure)}")

    def _listed(self, inputs: Sequence[str]) -> str:
        return ", ".join(repr(self._client_names.get(name, name)) for name in inputs)
