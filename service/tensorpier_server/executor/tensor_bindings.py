"""What binds one job to a worker's memory: the resident tensors that it uses there, and the results that it leaves."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorpier_server.executor import resident
from tensorpier_server.executor.lane import BatchCall
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.executor.resident_tensors import Origin
from tensorpier_server.ipc.bindings import BindingReport, BindingSpec, BoundInput, Drop, Keep
from tensorpier_server.spec.tensors import Tensors, meta_tensor

_NO_DATA = np.empty(0, np.uint8)


class TensorBindings:
    """The resident tensors that one job reads or changes in a worker, and the results that it leaves there."""

    def __init__(
        self,
        device_contexts: Sequence[DeviceContext],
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
        self._device_contexts = device_contexts
        self._inputs = inputs
        self._modified = modified
        self._keep = keep
        self._returned = returned
        self._keep_under = next(resident.keys)
        self._closed = False

    @property
    def may_rerun(self) -> bool:
        """Whether the job can run again after its worker's death."""
        return not self.writes and all(each.exists for each in self._inputs.values())

    def sent(self, inputs: Tensors) -> Tensors:
        """The inputs whose data must go with the job. The worker has the others, which may have changed there."""
        bound = self._inputs
        return {
            name: array
            for name, array in inputs.items()
            if name not in bound or (bound[name].array is not None and not bound[name].on_worker)
        }

    def attach(self, call: BatchCall) -> None:
        """Adds the bindings to a batch of one."""
        sent = self.sent(inputs := call.members[0])
        bound = {
            name: BoundInput(each.key, name in sent, each in self._modified, each.listed)
            for name, each in self._inputs.items()
        }
        call.members = [{name: sent.get(name, _NO_DATA) for name in inputs}]
        call.bindings = BindingSpec(bound, self._room_for_caches(), self._keep, self._keep_under, self._returned)

    def _room_for_caches(self) -> int:
        if not self._inputs or self.device_index is None:
            return 0
        context, owners = self._device_contexts[self.device_index], {each.owner for each in self._inputs.values()}
        return max(
            0, int(min(context.budget.free, context.device.run_memory, *(owner.memory_left for owner in owners)))
        )

    def ran(self, device_index: int, report: BindingReport) -> None:
        by_key = {each.key: each for each in self._inputs.values()}
        for key, prepacked_bytes in report.prepacked_bytes.items():
            if each := by_key.get(key):
                each.used_by_worker(each in self._modified, prepacked_bytes)
            else:  # it moved away after this run's caller had left
                self._device_contexts[device_index].supervisor.drop(Drop(key))
        self.origin = Origin(self._device_contexts[device_index], self._keep_under if report.kept else None)
        self.kept = {name: meta_tensor(*description) for name, description in report.kept.items()}
        if self._closed:
            self.close()

    def close(self) -> None:
        """Drops results that nobody has taken, now or when they come."""
        self._closed = True
        kept, self.kept = self.kept, {}
        for name in kept:
            assert self.origin is not None
            self.origin.device_context.supervisor.drop(Drop((self._keep_under, name)))
