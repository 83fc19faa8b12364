"""The resident tensors inside a worker, and the prepacked forms that ops have made of them.

On the CPU, a tensor that a run has made or changed lies in the worker's arena, which outlasts the worker.
"""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.devices.driver import Stream
from tensorpier_server.ipc.arena import Arena, mapping_of
from tensorpier_server.ipc.bindings import (
    Backup,
    BindingReport,
    BindingSpec,
    BoundInput,
    Drop,
    Keep,
    lost_with_the_worker,
)
from tensorpier_server.ipc.tensors import pack
from tensorpier_server.spec.prepack_cache import PrepackCache, Prepacked
from tensorpier_server.spec.runners import Scope
from tensorpier_server.spec.tensors import DeviceTensors


@dataclass(eq=False, slots=True)
class Entry:
    """One resident tensor in a worker."""

    tensor: Any
    backup: Array | None = None  # its values for the server: on the CPU its own memory, and otherwise a copy
    version: int = 0
    writers: int = 0  # the runs that are changing it now
    # Its prepacked forms. The dict is replaced and never changed, since a run may still be using the old one.
    forms: dict[Hashable, Prepacked] = field(default_factory=dict)

    def report(self, key: Hashable, results: Arena) -> Backup:
        return Backup(key, self.version, None if self.backup is None else pack([("", self.backup)], results, [])[0])


class WorkerStore:
    """A worker's resident tensors, for both lanes. A tensor enters only once the device has finished writing it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries: dict[Hashable, Entry] = {}
        self.unsaved: dict[Hashable, float] = {}  # those that are only on an accelerator, and when each last changed
        self.backup_room = 0  # the most bytes of backups that an accelerator's worker may hold

    def find(self, name: str, bound: BoundInput, array: Array, stream: Stream) -> Entry:
        entry = self.entries.get(bound.key)
        if entry is None:
            if not bound.sent:
                raise lost_with_the_worker(f"the tensor of input {name}")
            tensor = stream.upload(array)
            entry = Entry(stream.copy(tensor) if tensor is array and not bound.lasting else tensor)
            stream.record().synchronize()
            with self.lock:
                entry = self.entries.setdefault(bound.key, entry)
        return entry

    def drop(self, order: Drop) -> None:
        with self.lock:
            if not order.only_prepacked:
                self.entries.pop(order.key, None)
                self.unsaved.pop(order.key, None)
            elif entry := self.entries.get(order.key):
                entry.forms = {}


class RunBindings:
    """One run's use of the store: the resident inputs that it reads, and the results that it leaves there."""

    def __init__(self, store: WorkerStore, spec: BindingSpec, stream: Stream, results: Arena) -> None:
        self._store = store
        self._spec = spec
        self._stream = stream
        self._results = results
        self._entries: dict[str, Entry] = {}
        self._kept: dict[str, Entry] = {}
        self._outdated: list[Array | None] = []  # backups that the server relies on until it has this run's reply
        self._forms: dict[str, dict[Hashable, Prepacked]] = {}
        self.prepacked = PrepackCache(self._forms, spec.room)

    def tensor(self, name: str, array: Array) -> Any:
        """The input as the device holds it, or None if it is not resident here."""
        if (bound := self._spec.inputs.get(name)) is None:
            return None
        entry = self._store.find(name, bound, array, self._stream)
        if bound.modified:
            self._begin_writing(entry)
        else:
            self._forms[name] = entry.forms
        self._entries[name] = entry
        return entry.tensor

    def keep(self, results: DeviceTensors, scope: Scope) -> DeviceTensors:
        """Takes the results that are to stay, and returns the rest. Strings never stay: no shape tells their size."""
        outputs = {
            name: tensor
            for name, tensor in results.items()
            if name not in self._spec.returned and not (isinstance(tensor, np.ndarray) and tensor.dtype.hasobject)
        }
        arrays = any(isinstance(tensor, np.ndarray) for tensor in outputs.values())
        if self._spec.keep < (Keep.ALL if arrays else Keep.TENSORS):
            outputs = {}
        # A later run may change a resident tensor, so no result shares memory with one.
        taken = {id(_base_of(entry.backup)) for entry in self._entries.values() if entry.backup is not None}
        rest = {
            name: self._results.copy(tensor) if taken and id(_base_of(tensor)) in taken else tensor
            for name, tensor in results.items()
            if name not in outputs
        }
        if outputs:
            taken.update(id(_base_of(tensor)) for tensor in rest.values())
            kept = {name: self._own(tensor, scope, taken) for name, tensor in outputs.items()}
            self._stream.record().synchronize()
            scope.verify()
            self._kept = kept
        return rest

    def end(self, succeeded: bool) -> BindingReport:
        """Once the device is done with the run."""
        sizes, changed = {}, dict[Hashable, Entry]()
        kept: dict[str, tuple[Shape, np.dtype[Any]]] = {}
        with self._store.lock:
            for name, entry in self._entries.items():
                bound = self._spec.inputs[name]
                added = {form: value for (source, form), value in self.prepacked.added.items() if source == name}
                if bound.modified:
                    entry.forms, entry.writers, entry.version = {}, entry.writers - 1, entry.version + 1
                    changed[bound.key] = entry
                # Not if the tensor has changed meanwhile, or its forms were dropped.
                elif added and succeeded and entry.forms is self._forms[name]:
                    entry.forms = entry.forms | added
                sizes[bound.key] = sum(form.size for form in entry.forms.values())
            for name, entry in self._kept.items() if succeeded else ():
                key: Hashable = self._spec.keep_under, name
                changed[key] = self._store.entries[key] = entry
                kept[name] = tuple(entry.tensor.shape), self._stream.dtype_of(entry.tensor)
            for key, entry in changed.items() if self._stream.asynchronous else ():
                self._outdated.append(entry.backup)
                entry.backup, self._store.backup_room = None, self._spec.backup_room
                if key in self._store.entries:
                    self._store.unsaved[key] = time.monotonic()
            backups = [entry.report(key, self._results) for key, entry in changed.items()]
        return BindingReport(sizes, kept, backups, succeeded)

    def _begin_writing(self, entry: Entry) -> None:
        with self._store.lock:
            if not self._stream.asynchronous:
                if entry.backup is None:
                    entry.tensor, entry.backup = self._copy_to_arena(entry.tensor)
            elif isinstance(entry.tensor, np.ndarray) and not entry.tensor.flags.writeable:
                entry.tensor = self._stream.copy(entry.tensor)
            entry.writers += 1

    def _own(self, tensor: Any, scope: Scope, taken: set[int]) -> Entry:
        """A kept result needs memory of its own, where it may be a view of an input, of weights or of a buffer."""
        is_array = isinstance(tensor, np.ndarray)
        if self._stream.asynchronous:
            return Entry(tensor if scope.outputs_are_fresh and not is_array else self._stream.copy(tensor))
        if is_array and tensor.flags.writeable and mapping_of(tensor) is not None:
            block = _base_of(tensor)
            if block.nbytes == tensor.nbytes and id(block) not in taken:
                taken.add(id(block))
                return Entry(tensor, tensor)
        return Entry(*self._copy_to_arena(tensor))

    def _copy_to_arena(self, tensor: Any) -> tuple[Any, Array]:
        """The copy as the CPU's backend takes it, and as an array."""
        if isinstance(tensor, np.ndarray):
            array = self._results.copy(tensor)
            return array, array
        from tensorpier_server.backends.device_runs import to_torch

        array = self._stream.download(tensor, self._results.empty)
        return to_torch(array), array


def _base_of(tensor: Any) -> Any:
    """The array that owns a view's memory."""
    while isinstance(tensor, np.ndarray) and isinstance(tensor.base, np.ndarray):
        tensor = tensor.base
    return tensor
