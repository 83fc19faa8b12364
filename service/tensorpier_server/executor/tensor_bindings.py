"""What binds one job to a worker's memory: the resident tensors that it uses there, and the results that it leaves."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorpier_server.executor import resident
from tensorpier_server.executor.lane import BatchCall
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.executor.resident_tensors import Origin, ResidentTensors
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec, BoundInput, Drop, Keep
from tensorpier_server.spec.tensors import Tensors, meta_tensor

_NO_DATA = np.empty(0, np.uint8)


class TensorBindings:
    """The resident tensors that one job reads or changes in a worker, and the results that it leaves there."""

    def __init__(
        self,
        store: ResidentTensors,
        context: DeviceContext | None,
        inputs: Mapping[str, Resident],
        modified: Sequence[Resident] = (),
        keep: Keep = Keep.NONE,
        returned: frozenset[str] = frozenset(),
    ) -> None:
        """Without a `context`, the job may run anywhere."""
        self.device_index = None if context is None else context.number
        self.writes = bool(modified)
        self.origin: Origin | None = None  # once it has run
        self.kept: Tensors = {}  # the meta tensors of results that are in the worker, and are nobody's yet
        self.closed = False
        self._store = store
        self._inputs = inputs
        self._modified = [each for each in inputs.values() if each in modified]
        self._keep = keep
        self._returned = returned
        self._keep_under = next(resident.keys)

    @property
    def may_rerun(self) -> bool:
        """Whether the job can run again after its worker's death. An op's write is one that it can repeat."""
        return all(each.exists for each in self._inputs.values())

    def sent(self, inputs: Tensors) -> Tensors:
        """The inputs that must be made ready to go with the job. Resident numbers are ready, or in the worker."""
        bound = self._inputs
        return {
            name: array
            for name, array in inputs.items()
            if name not in bound or (array.dtype.hasobject and not bound[name].on_worker)
        }

    def attach(self, call: BatchCall) -> None:
        """Adds the bindings to a batch of one."""
        inputs, bound = dict(call.members[0]), {}
        for name, each in self._inputs.items():
            # Not the job's own array, as the worker may have changed the tensor, and died, since the job was made.
            array = None if each.on_worker or (each.torn_by and self not in each.torn_by) else each.array
            if array is None or not array.dtype.hasobject:
                inputs[name] = _NO_DATA if array is None else array
            lasting = each.listed and not each.stranded
            bound[name] = BoundInput(each.key, array is not None, each in self._modified, lasting)
        for each in self._modified:
            each.writers.add(self)
        repairs = any(self in each.torn_by for each in self._modified)
        call.members = [inputs]
        call.bindings = BindingSpec(
            bound,
            self._room_for_caches(),
            self._keep,
            self._keep_under,
            self._returned,
            self._store.backup_room if self._keep or self._modified else 0,
            repairs,
        )

    def _room_for_caches(self) -> int:
        if not self._inputs or self.device_index is None:
            return 0
        context, owners = self._store.device_contexts[self.device_index], {each.owner for each in self._inputs.values()}
        return max(
            0, int(min(context.budget.free, context.device.run_memory, *(owner.memory_left for owner in owners)))
        )

    def ran(self, device_index: int, report: BindingReport) -> None:
        context, by_key = self._store.device_contexts[device_index], {each.key: each for each in self._inputs.values()}
        backups = {backup.key: self._store.note_backup(context, backup) for backup in report.backups}
        for each in self._modified:
            each.writers.discard(self)
            if report.succeeded:
                each.torn_by.discard(self)
        for key, prepacked_bytes in report.prepacked_bytes.items():
            if used := by_key.get(key):
                used.used_by_worker(prepacked_bytes, backups.get(key))
            else:  # it moved away after this run's caller had left
                context.supervisor.drop(Drop(key))
        self.origin = Origin(context, self._keep_under if report.kept else None, backups)
        self.kept = {name: meta_tensor(*description) for name, description in report.kept.items()}
        if self.closed:
            self.close()

    def close(self) -> None:
        """Drops results that nobody has taken, now or when they come. A write that it was to repeat stays torn."""
        self.closed = True
        for each in self._modified:
            if self in each.torn_by:
                each.lose()
        kept, self.kept = self.kept, {}
        for name in kept:
            assert self.origin is not None
            self.origin.device_context.supervisor.drop(Drop((self._keep_under, name)))
