"""A computation as the front ends see it: a model, whose requests become the jobs of its steps."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from tensorpier_server.engine.computations.planning import Plan, plan
from tensorpier_server.engine.computations.steps import Graph, ModelStep
from tensorpier_server.executor.resident import DeviceContext, Resident
from tensorpier_server.executor.resident_tensors import Origin, ResidentTensors, resident_size
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.tensors import Tensors
from tensorpier_server.tenants.tenant import Caller

MAX_DEPTH = 8
_PLANS_KEPT = 4


class Constants:
    """A computation's constant arrays. Each is copied to a device by the first step that reads it there, and stays."""

    def __init__(self, store: ResidentTensors, owner: Caller, arrays: Tensors) -> None:
        self.arrays = arrays
        self.size = sum(map(resident_size, arrays.values()))
        self._store = store
        self._owner = owner
        self._on_devices: dict[tuple[int, str], Resident] = {}

    def at(self, device: DeviceContext, name: str) -> Resident:
        if (resident := self._on_devices.get((device.number, name))) is None:
            resident = self._store.unlisted(self._owner, name, self.arrays[name], Origin(device))
            self._on_devices[device.number, name] = resident
        return resident

    def leave_devices(self) -> None:
        while self._on_devices:
            self._on_devices.popitem()[1].evict()


class Parts(NamedTuple):
    """What a computation has beyond a model."""

    graph: Graph
    constants: Constants
    resident_ids: Mapping[str, str]  # of the constants that are their owner's resident tensors
    find_model: Callable[[str], ModelEntry]  # at each run, as models and rights change


class Computation(Model):
    """A checked graph of ops and models, which clients call as they would a model."""

    def __init__(
        self,
        name: str,
        version: str,
        description: Description,
        config: ModelConfig,
        counters: Counters,
        max_result_bytes: int,
        label: str,
        parts: Parts,
    ) -> None:
        super().__init__(name, version, description, config, counters, max_result_bytes, label)
        self.graph, self.constants, self.resident_ids, self.find_model = parts
        self.max_result_bytes = max_result_bytes
        self.is_plain = False
        self.decoupled = any(isinstance(step, ModelStep) and step.streams for step in self.graph.steps)
        graph, whole, arrays = self.graph, self.target, self.constants.arrays

        @lru_cache(_PLANS_KEPT)
        def plan_for(outputs: frozenset[str], keep: bool, on_torch: bool) -> Plan:
            return plan(graph, whole, {graph.outputs[name] for name in outputs}, keep, on_torch, arrays)

        self.plan_for = plan_for
