"""A version of a Python model, which runs in processes of its own and not in the workers."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.executor.budget import TURN_SECONDS
from tensorpier_server.executor.instance_group import InstanceGroup, InstanceSpec
from tensorpier_server.ipc.arena import SHARED_BYTES
from tensorpier_server.ipc.instance_messages import Load, Ready
from tensorpier_server.registry import interpreters, lfs, python_config
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.model_version import ModelVersion
from tensorpier_server.registry.python_model import PythonModel
from tensorpier_server.registry.snapshots import Original, Snapshot
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext
from tensorpier_server.spec.backends import Backend
from tensorpier_server.spec.jobs import Job
from tensorpier_server.spec.load_specs import Sample
from tensorpier_server.spec.warmup_inputs import inputs_of


class PythonVersion(ModelVersion):
    """Its size is what its instances hold, in the device's budget if they use the device and else in the host's."""

    def __init__(
        self,
        load_context: ModelLoadContext,
        name: str,
        number: str,
        source: Original,
        counters: Counters,
        operators_config: Callable[[], ModelConfig] | None,
    ) -> None:
        """`operators_config` reads the config on disk, where the model is served under one that a client sent."""
        super().__init__(load_context, name, number, source, counters)
        assert load_context.host is not None
        self.on_host = True
        self._host = load_context.host
        self._original = source
        self._operators_config = operators_config
        self._group = InstanceGroup(self.label, self._host.arena, load_context.max_run_seconds, self._count_growth)
        self._pool = load_context.queues.pool_for(self._group)
        self._has_lent_its_room = False

    async def _choose_budget(self, backend: Backend) -> None:
        placed = python_config.placements(self.name, self._original.config, self._host.devices)
        if all(each.device_index is None for each in placed):
            self.budget = self._host.budget

    async def _start(self, key: str, snapshot: Snapshot) -> int:
        file, config, folder, home = snapshot
        assert folder is not None
        assert home is not None
        host, devices = self._host.device, self._host.devices
        named = interpreters.named_in(config)
        if self._operators_config is not None:
            own = interpreters.named_in(await asyncio.to_thread(self._operators_config))
            if named not in ("", own):
                raise Cause.NOT_PERMITTED.error("only the operator's files and settings may name an interpreter")
            named = own
        interpreter = await asyncio.to_thread(interpreters.find, named, home, folder / "environment", host.threads)
        shared_args = {
            "model_config": python_config.as_triton_json(self.name, file.path, config, devices),
            "model_repository": str(home),
            "model_name": self.name,
            "model_version": self.number,
        }
        most_bytes = int(self._load_context.max_result_bytes)  # a setting's class would not unpickle in an instance
        dtypes, specs = [element.dtype.name for element in ElementType], []
        for name, kind, device_id, device_index in python_config.placements(self.name, config, devices):
            own_args = {
                "model_instance_name": name,
                "model_instance_kind": kind,
                "model_instance_device_id": str(device_id),
            }
            load = Load(str(file.path), shared_args | own_args, dtypes, SHARED_BYTES, most_bytes)
            specs.append(
                InstanceSpec(interpreter, load, device_index, config.settings.instance_memory or host.run_memory)
            )
        model: Model | None = self.known

        def warm_ups(ready: Ready) -> list[tuple[Sample, Job]]:
            nonlocal model
            model = model or self._describe(config, home, ready, len(specs))
            return [(sample, self._job_for(model, sample, config)) for sample in config.samples]

        try:
            await self._group.start(specs, warm_ups, proven=self.known is not None)
        except OdlaError as failure:
            raise await asyncio.to_thread(_naming_pointers, failure, home) from None
        self.known = model
        return self._held()

    def _stop(self, key: str) -> None:
        self._group.stop()

    async def _drain(self, model: Model) -> None:
        """A run may be waiting for the very model that wants its room. That gets it early, and this leaves after."""
        paused = asyncio.ensure_future(super()._drain(model))
        try:
            while not paused.done():
                await asyncio.wait([paused], timeout=TURN_SECONDS / 10)
                if not paused.done() and self._group.listener.is_calling():
                    self._has_lent_its_room = True
                    self.budget.leave(self)
        finally:
            paused.cancel()

    def _must_leave(self) -> bool:
        has_lent, self._has_lent_its_room = self._has_lent_its_room, False
        return has_lent or super()._must_leave()

    def _describe(self, config: ModelConfig, home: Path, ready: Ready, instances: int) -> Model:
        if ready.config is not None:
            config = python_config.completed(config, home, ready.config)
        model = PythonModel(
            self.name, self.number, config, self.counters, self._load_context.max_result_bytes, instances
        )
        model.target.pool = self._pool
        return model

    def _job_for(self, model: Model, sample: Sample, config: ModelConfig) -> Job:
        try:
            return model.job(inputs_of(sample, config.listing, model.signature, self._host.device.run_memory), ())
        except OdlaError as failure:
            raise failure.cause.error(f"{sample.label} failed: {failure}") from None

    def _held(self) -> int:
        """On an accelerator, that is what torch reports, if anything. Each device has its own instances."""
        group, by_device = self._group, dict[int | None, int]()
        for number, spec in enumerate(group.specs):
            if spec.device_index is not None or self.budget is self._host.budget:
                size = group.device_bytes.get(number) or group.held.get(number, 0)
                by_device[spec.device_index] = by_device.get(spec.device_index, 0) + size
        return max(by_device.values())

    def _count_growth(self) -> None:
        if self.loaded is not None and not self._has_lent_its_room:
            self.budget.leave(self)
            self.size = min(self._held(), self.budget.capacity)
            self.budget.add(self)
            for budget in self.budget.each:
                budget.resize(budget.capacity)  # which evicts what no longer fits


def _naming_pointers(failure: OdlaError, home: Path) -> OdlaError:
    """A Git LFS pointer that the model does not read is harmless, so one is looked for only after a failure."""
    try:
        for folder, _, names in os.walk(home):
            for path in (Path(folder, name) for name in names):
                if not path.is_symlink():
                    lfs.refuse_pointer(path)
    except OdlaError as pointer:
        return failure.cause.error(f"{failure}; {pointer}")
    return failure


def version_for(
    load_context: ModelLoadContext,
    name: str,
    number: str,
    source: Original,
    counters: Counters,
    operators_config: Callable[[], ModelConfig] | None,
) -> ModelVersion:
    """A version of one of the operator's models, of the class that its backend needs."""
    if source.backend.own_processes:
        return PythonVersion(load_context, name, number, source, counters, operators_config)
    return ModelVersion(load_context, name, number, source, counters)
