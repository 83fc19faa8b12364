"""The resident tensors inside a worker, and what ops have derived from them."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.devices.driver import Stream
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec, BoundInput, Drop, Keep, lost_with_the_worker
from tensorpier_server.spec.prepack_cache import PrepackCache, Prepacked
from tensorpier_server.spec.tensors import DeviceTensors


@dataclass(eq=False, slots=True)
class _Entry:
    tensor: Any
    forms: dict[Hashable, Prepacked] = field(
        default_factory=dict
    )  # replaced, never changed: runs still use the old ones


class WorkerStore:
    """Both lanes use it. A tensor enters only once the device has finished writing it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self.lock = threading.Lock()

    def find(self, name: str, held: BoundInput, array: Array, stream: Stream) -> _Entry:
        entry = self._entries.get(held.key)
        if entry is None:
            if not held.sent:
                raise lost_with_the_worker(f"the tensor of input {name}")
            tensor = stream.upload(array)
            # What is writable here lies in the lane's memory, which the next batch reuses.
            entry = _Entry(stream.copy(tensor) if tensor is array and array.flags.writeable else tensor)
            stream.finish()
            entry = self._entries.setdefault(held.key, entry)
        if held.modified:
            with self.lock:
                if isinstance(entry.tensor, np.ndarray) and not entry.tensor.flags.writeable:
                    entry.tensor = stream.copy(entry.tensor)
        return entry

    def add(self, key: Hashable, tensor: object) -> None:
        self._entries[key] = _Entry(tensor)

    def drop(self, order: Drop) -> None:
        with self.lock:
            if not order.only_derived:
                self._entries.pop(order.key, None)
            elif entry := self._entries.get(order.key):
                entry.forms = {}


class RunBindings:
    """One run's dealings with the store."""

    def __init__(self, store: WorkerStore, holding: BindingSpec, stream: Stream) -> None:
        self._store = store
        self._holding = holding
        self._stream = stream
        self._entries: dict[str, _Entry] = {}
        self._kept: dict[str, tuple[Shape, np.dtype[Any]]] = {}
        self._forms: dict[str, dict[Hashable, Prepacked]] = {}
        self.prepacked = PrepackCache(self._forms, holding.room)

    def tensor(self, name: str, array: Array) -> Any:
        """The input as the device holds it, or None if it is not resident here."""
        if (held := self._holding.inputs.get(name)) is None:
            return None
        entry = self._entries[name] = self._store.find(name, held, array, self._stream)
        if not held.modified:
            self._forms[name] = entry.forms
        return entry.tensor

    def keep(self, results: DeviceTensors) -> DeviceTensors:
        """Returns those that do not stay here. Strings never do, as an outline cannot tell their size."""
        outputs = {
            name: tensor
            for name, tensor in results.items()
            if name not in self._holding.returned and not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject)
        }
        arrays = any(isinstance(tensor, np.ndarray) for tensor in outputs.values())
        if self._holding.keep < (Keep.ALL if arrays else Keep.TENSORS):
            return results
        if not arrays:  # torch's may be views of an input or of a model's weights
            outputs = {name: self._stream.copy(tensor) for name, tensor in outputs.items()}
        self._kept = {name: (tuple(tensor.shape), self._stream.dtype_of(tensor)) for name, tensor in outputs.items()}
        self._stream.finish()
        for name, tensor in outputs.items():
            self._store.add((self._holding.keep_under, name), tensor)
        return {name: tensor for name, tensor in results.items() if name not in outputs}

    def end(self, succeeded: bool) -> BindingReport:
        """Once the device is done with the run."""
        sizes = {}
        with self._store.lock:
            for name, entry in self._entries.items():
                held = self._holding.inputs[name]
                added = {form: value for (source, form), value in self.prepacked.added.items() if source == name}
                if held.modified:
                    entry.forms = {}
                # Not if the tensor has changed meanwhile, or its forms were dropped.
                elif added and succeeded and entry.forms is self._forms[name]:
                    entry.forms = entry.forms | added
                sizes[held.key] = sum(form.size for form in entry.forms.values())
        return BindingReport(sizes, self._kept if succeeded else {})
