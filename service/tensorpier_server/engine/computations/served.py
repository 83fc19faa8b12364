"""The computations in the operator's folder: saved ones, and Triton's ensembles."""

import asyncio
from collections.abc import Iterable
from functools import partial

from tensorpier.protocol.computations import read_computation
from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.engine.computations import document, ensembles
from tensorpier_server.engine.computations.building import Builder, BuildSpec
from tensorpier_server.engine.computations.computation import Computation
from tensorpier_server.engine.computations.steps import ModelStep
from tensorpier_server.engine.computations.version import ComputedVersion
from tensorpier_server.executor.pinned_inputs import Inputs
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.repository import ComputedSource, Repository
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import Version
from tensorpier_server.spec.backends import ENSEMBLE
from tensorpier_server.tenants.tenant import Caller, Tenant, TenantPolicy

_NO_LIMIT = 1 << 62


class ServedComputations:
    """Loads the ensembles and saved computations of the model folder.

    Their steps are the operator's models, whatever the caller has uploaded or may call by itself.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._operator = Caller(Tenant("(operator)", TenantPolicy(_NO_LIMIT, _NO_LIMIT, upload=True, admin=True)), "")
        self._being_checked: dict[str, set[str]] = {}  # with the models that each calls

    def version(self, repository: Repository, source: ComputedSource, counters: Counters) -> Version:
        build = partial(self._build, repository, source, counters)
        replacing = repository.entries[source.name].serving.get(source.number)
        return ComputedVersion(self._builder.load_context, source.name, source.number, counters, build, replacing)

    async def _build(self, repository: Repository, source: ComputedSource, counters: Counters) -> Computation:
        name, number, path, config, loads_steps = source
        constants: Inputs = []
        if config.backend == ENSEMBLE:
            described = ensembles.describe(config)
        else:
            text, arrays = await asyncio.to_thread(read_computation, path)
            described, constants = document.parse(text), list(arrays.items())
        self._being_checked[name] = {step.model for step in described.steps if step.model is not None}
        try:
            self._refuse_cycles(repository, [name], set())
            await self._builder.ops.complete.wait()
            load = partial(_load_if_unloaded, repository) if loads_steps else None
            spec = BuildSpec(described, constants, self._operator, partial(_find, repository), config, "", load)
            return await self._builder.build(spec, name, number, counters)
        finally:
            del self._being_checked[name]

    def _refuse_cycles(self, repository: Repository, path: list[str], seen: set[str]) -> None:
        """Refuse models that call one another, since each would wait for the next to load."""
        for called in self._models_called_by(repository, path[-1]):
            if called == path[0]:
                cycle = " -> ".join(map(quoted, [*path, called]))
                raise Cause.BAD_REQUEST.error(f"these models call one another in a cycle: {cycle}")
            if called not in seen:
                seen.add(called)
                self._refuse_cycles(repository, [*path, called], seen)

    def _models_called_by(self, repository: Repository, name: str) -> Iterable[str]:
        if name in self._being_checked:
            return self._being_checked[name]
        entry = repository.entries.get(name)
        known = [version.known for version in entry.serving.values()] if entry else []
        steps = [step for model in known if isinstance(model, Computation) for step in model.graph.steps]
        return [step.model for step in steps if isinstance(step, ModelStep)]


def _find(repository: Repository, name: str) -> ModelEntry:
    if (entry := repository.entries.get(name)) is None:
        raise Cause.NOT_FOUND.error(f"there is no model {quoted(name)} in the model folder")
    return entry


async def _load_if_unloaded(repository: Repository, name: str) -> None:
    entry = _find(repository, name)
    if not (entry.serving or entry.changes):
        await repository.load(entry)
