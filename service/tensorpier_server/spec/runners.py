"""The interface between a worker's lanes and the models and ops that they run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.tensors import Allocate, DeviceTensors


@dataclass(slots=True)
class Interrupt:
    """Lets another thread stop a run. A runner that can be stopped early says how with `on_request`."""

    requested: bool = False
    _stop: Callable[[], None] | None = field(default=None, repr=False)

    def on_request(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        if self.requested:
            stop()

    def request(self) -> None:
        self.requested = True
        if self._stop is not None:
            self._stop()


class Scope(NamedTuple):
    """What a lane lends to one run."""

    interrupt: Interrupt
    allocate: Allocate
    prepacked: PrepackCache


class Runner(Protocol):
    """A target inside the worker. It may return numpy arrays or, on the torch backend, tensors on its device."""

    on_device: bool  # its inputs come as the backend's own tensors; otherwise as numpy arrays

    def run(self, inputs: DeviceTensors, outputs: tuple[str, ...], params: Any, scope: Scope) -> DeviceTensors: ...

    def trim(self) -> None:
        """Give back working memory that no run is using. Called on any thread."""


class BackendLoader(Protocol):
    """The module `loader` of a backend's package."""

    def load(self, file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]: ...

    def external_files(self, path: Path) -> list[str]:
        """The files that a model names, relative to its folder."""
