"""The computations in the operator's folder: saved ones, and Triton's ensembles."""

import asyncio
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tensorpier.protocol.computations import read_computation
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.engine.computations import document, ensembles
from tensorpier_server.engine.computations.building import Builder, Recipe
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.steps import ModelStep
from tensorpier_server.engine.computations.version import ComputedVersion
from tensorpier_server.executor.pinned_inputs import Inputs
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.repository import Repository
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import Version
from tensorpier_server.spec.backends import ENSEMBLE
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy

_NO_LIMIT = 1 << 62


class ServedComputations:
    """Their steps are the operator's models, whatever the caller has uploaded or may call by itself."""

    def __init__(self, builder: Builder, repository: Repository) -> None:
        self._builder = builder
        self._repository = repository
        self._operator = Caller(Tenant("(operator)", TenantPolicy(_NO_LIMIT, _NO_LIMIT, admin=True)), "")
        self._being_checked: dict[str, set[str]] = {}  # with the models that each calls

    def version(self, name: str, number: str, path: Path, declared: ModelConfig, counters: Counters) -> Version:
        build = partial(self._build, name, number, path, declared, counters)
        return ComputedVersion(self._builder.load_context, name, number, counters, build)

    async def _build(
        self, name: str, number: str, path: Path, declared: ModelConfig, counters: Counters
    ) -> Computation:
        constants: Inputs = []
        if declared.backend == ENSEMBLE:
            described = ensembles.describe(declared)
        else:
            text, arrays = await asyncio.to_thread(read_computation, path)
            described, constants = document.parse(text), list(arrays.items())
        self._being_checked[name] = {step.model for step in described.steps if step.model is not None}
        try:
            self._refuse_circles([name], set())
            await self._builder.ops.complete.wait()
            recipe = Recipe(described, constants, self._operator, self._find, declared, "", self._load_if_unloaded)
            return await self._builder.build(recipe, name, number, counters)
        finally:
            del self._being_checked[name]

    def _find(self, name: str) -> ModelEntry:
        if (entry := self._repository.entries.get(name)) is None:
            raise Cause.NOT_FOUND.error(f"there is no model {quoted(name)} in the model folder")
        return entry

    async def _load_if_unloaded(self, name: str) -> None:
        entry = self._find(name)
        if not (entry.serving or entry.changes):
            await self._repository.load(entry)

    def _refuse_circles(self, path: list[str], seen: set[str]) -> None:
        """Or each would wait for the next to load."""
        for called in self._models_called_by(path[-1]):
            if called == path[0]:
                circle = " -> ".join(map(quoted, [*path, called]))
                raise Cause.BAD_REQUEST.error(f"these models call one another in a cycle: {circle}")
            if called not in seen:
                seen.add(called)
                self._refuse_circles([*path, called], seen)

    def _models_called_by(self, name: str) -> Iterable[str]:
        if name in self._being_checked:
            return self._being_checked[name]
        entry = self._repository.entries.get(name)
        known = [version.known for version in entry.serving.values()] if entry else []
        steps = [step for model in known if isinstance(model, Computation) for step in model.graph.steps]
        return [step.model for step in steps if isinstance(step, ModelStep)]
