"""The resident tensors inside a worker, and the prepacked forms that ops have made of them."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.devices.driver import Stream
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec, BoundInput, Drop, Keep, lost_with_the_worker
from tensorpier_server.spec.prepack_cache import PrepackCache, Prepacked
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors


@dataclass(eq=False, slots=True)
class _Entry:
    tensor: Any
    # Its prepacked forms. The dict is replaced and never changed, since a run may still be using the old one.
    forms: dict[Hashable, Prepacked] = field(default_factory=dict)


class WorkerStore:
    """A worker's resident tensors, for both lanes. A tensor enters only once the device has finished writing it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self.lock = threading.Lock()

    def find(self, name: str, bound: BoundInput, array: Array, stream: Stream) -> _Entry:
        entry = self._entries.get(bound.key)
        if entry is None:
            if not bound.sent:
                raise lost_with_the_worker(f"the tensor of input {name}")
            tensor = stream.upload(array)
            entry = _Entry(stream.copy(tensor) if tensor is array and not bound.lasting else tensor)
            stream.record().synchronize()
            entry = self._entries.setdefault(bound.key, entry)
        if bound.modified:
            with self.lock:
                if isinstance(entry.tensor, np.ndarray) and not entry.tensor.flags.writeable:
                    entry.tensor = stream.copy(entry.tensor)
        return entry

    def add(self, key: Hashable, tensor: object) -> None:
        self._entries[key] = _Entry(tensor)

    def drop(self, order: Drop) -> None:
        with self.lock:
            if not order.only_prepacked:
                self._entries.pop(order.key, None)
            elif entry := self._entries.get(order.key):
                entry.forms = {}


class RunBindings:
    """One run's use of the store: the resident inputs that it reads, and the results that it leaves there."""

    def __init__(self, store: WorkerStore, spec: BindingSpec, stream: Stream) -> None:
        self._store = store
        self._spec = spec
        self._stream = stream
        self._entries: dict[str, _Entry] = {}
        self._kept: dict[str, tuple[Shape, np.dtype[Any]]] = {}
        self._forms: dict[str, dict[Hashable, Prepacked]] = {}
        self.prepacked = PrepackCache(self._forms, spec.room)

    def tensor(self, name: str, array: Array) -> Any:
        """The input as the device holds it, or None if it is not resident here."""
        if (bound := self._spec.inputs.get(name)) is None:
            return None
        entry = self._entries[name] = self._store.find(name, bound, array, self._stream)
        if not bound.modified:
            self._forms[name] = entry.forms
        return entry.tensor

    def keep(self, results: DeviceTensors, scope: Scope) -> DeviceTensors:
        """Stores the results that are to stay, and returns the rest. Strings never stay: no shape tells their size."""
        outputs = {
            name: tensor
            for name, tensor in results.items()
            if name not in self._spec.returned and not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject)
        }
        arrays = any(isinstance(tensor, np.ndarray) for tensor in outputs.values())
        if self._spec.keep < (Keep.ALL if arrays else Keep.TENSORS):
            return results
        # A kept result needs memory of its own. A torch tensor may be a view of an input, of a model's weights or of a
        # graph's buffers. A read-only array is a view of an input, whose memory the server will reuse.
        for name, tensor in outputs.items():
            if not (tensor.flags.writeable if isinstance(tensor, np.ndarray) else scope.outputs_are_fresh):
                outputs[name] = self._stream.copy(tensor)
        self._stream.record().synchronize()
        scope.verify()
        self._kept = {name: (tuple(tensor.shape), self._stream.dtype_of(tensor)) for name, tensor in outputs.items()}
        for name, tensor in outputs.items():
            self._store.add((self._spec.keep_under, name), tensor)
        return {name: tensor for name, tensor in results.items() if name not in outputs}

    def end(self, succeeded: bool) -> BindingReport:
        """Once the device is done with the run."""
        if not succeeded:  # it failed after `keep`, and the server will not hear of these
            for name in self._kept:
                self._store.drop(Drop((self._spec.keep_under, name)))
        sizes = {}
        with self._store.lock:
            for name, entry in self._entries.items():
                bound = self._spec.inputs[name]
                added = {form: value for (source, form), value in self.prepacked.added.items() if source == name}
                if bound.modified:
                    entry.forms = {}
                # Not if the tensor has changed meanwhile, or its forms were dropped.
                elif added and succeeded and entry.forms is self._forms[name]:
                    entry.forms = entry.forms | added
                sizes[bound.key] = sum(form.size for form in entry.forms.values())
        return BindingReport(sizes, self._kept if succeeded else {})
