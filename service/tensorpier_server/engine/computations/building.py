"""From a description and its constants to a computation that can run."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.tracing import current_id
from tensorpier_server.engine.computations import document, ensembles
from tensorpier_server.engine.computations.checking import Lookups, check
from tensorpier_server.engine.computations.computation import Computation, Constants, Parts
from tensorpier_server.engine.computations.shapes import Kind
from tensorpier_server.engine.submitter import JobSubmitter
from tensorpier_server.executor.pinned_inputs import Inputs, PinnedInputs
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.model_config import ModelConfig
from tensorpier_server.registry.ops.catalogue import OpCatalogue
from tensorpier_server.registry.statistics import Counters
from tensorpier_server.registry.version import ModelLoadContext
from tensorpier_server.spec.backends import COMPUTATION, ENSEMBLE
from tensorpier_server.spec.description import Description
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller


class Recipe(NamedTuple):
    described: document.Computation
    constants: Inputs
    owner: Caller
    find_model: Callable[[str], ModelEntry]
    declared: ModelConfig = ModelConfig()
    label: str = ""  # unless it is called what a model would be
    prepare_model: Callable[[str], Awaitable[None]] | None = None


@dataclass(eq=False)
class Builder:
    submitter: JobSubmitter
    ops: OpCatalogue
    load_context: ModelLoadContext
    _turns: WeakValueDictionary[Hashable, asyncio.Lock] = field(default_factory=WeakValueDictionary)  # by principal

    async def build(self, recipe: Recipe, name: str, number: str, counters: Counters) -> Computation:
        store, owner, declared = self.submitter.residents, recipe.owner, recipe.declared
        resident_ids = {value: data for value, data in recipe.constants if isinstance(data, str)}
        with PinnedInputs(store, owner.tenant, recipe.constants) as held:
            kinds = {
                value: Kind(array.dtype, array.shape, None if value in resident_ids else array)
                for value, array in held.inputs
            }
        if len(kinds) < len(recipe.constants):
            raise Cause.BAD_REQUEST.error("two constants have the same name")
        limit, is_ensemble = self.load_context.max_result_bytes, declared.backend == ENSEMBLE
        turns = self._turns.setdefault(owner.principal, asyncio.Lock())
        context = RequestContext(owner, self.submitter.scheduler.clock())
        context.known_id, query = current_id(), partial(self.submitter.query, context)
        lookups = Lookups(self.ops, partial(self._describe, recipe, context), query, limit, turns)
        graph, signature = await check(recipe.described, kinds, lookups, is_ensemble)
        if is_ensemble:
            graph, signature = ensembles.as_declared(graph, declared)
        arrays = {value: await store.copy_in(data) for value, data in recipe.constants if not isinstance(data, str)}
        backend = ENSEMBLE if is_ensemble else COMPUTATION
        description = Description(signature, False, True, "the models among its steps merge on their own", backend, {})
        parts = Parts(graph, Constants(store, owner, arrays), resident_ids, recipe.find_model)
        declared = declared._replace(labels={**graph.labels, **declared.labels})
        return Computation(name, number, description, declared, counters, limit, recipe.label, parts)

    async def _describe(self, recipe: Recipe, context: RequestContext, name: str, version: str) -> Model:
        if recipe.prepare_model is not None:
            await recipe.prepare_model(name)
        entry = recipe.find_model(name)
        if known := (await entry.find_once_loaded(version)).known:
            return known
        with await self.submitter.pin_model(entry, version, context) as model:
            return model
