"""From a description and its constants to a computation that can run."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from tensorpier.protocol.errors import Cause
from tensorpier_server.dispatching import Dispatcher
from tensorpier_server.graphs import document, ensembles
from tensorpier_server.graphs.checking import Lookups, check
from tensorpier_server.graphs.computation import Computation, Constants, Parts
from tensorpier_server.graphs.shapes import Kind
from tensorpier_server.models.description import COMPUTATION, ENSEMBLE, Description
from tensorpier_server.models.entry import Entry
from tensorpier_server.models.model import Model
from tensorpier_server.models.model_config import Declared
from tensorpier_server.models.statistics import Counters
from tensorpier_server.models.version import Site
from tensorpier_server.op_targets.catalogue import OpCatalogue
from tensorpier_server.runtime.held_inputs import Given, HeldInputs
from tensorpier_server.targets import Urgency
from tensorpier_server.tenants.tenant import Caller


class Recipe(NamedTuple):
    described: document.Computation
    constants: Given
    owner: Caller
    find_model: Callable[[str], Entry]
    declared: Declared = Declared()
    label: str = ""  # unless it is called what a model would be
    prepare_model: Callable[[str], Awaitable[None]] | None = None


@dataclass(eq=False)
class Builder:
    dispatcher: Dispatcher
    ops: OpCatalogue
    site: Site
    _turns: WeakValueDictionary[Hashable, asyncio.Lock] = field(default_factory=WeakValueDictionary)  # by party

    async def build(self, recipe: Recipe, name: str, number: str, counters: Counters) -> Computation:
        store, owner, declared = self.dispatcher.residents, recipe.owner, recipe.declared
        resident_ids = {value: data for value, data in recipe.constants if isinstance(data, str)}
        with HeldInputs(store, owner.tenant, recipe.constants) as held:
            kinds = {
                value: Kind(array.dtype, array.shape, None if value in resident_ids else array)
                for value, array in held.inputs
            }
        if len(kinds) < len(recipe.constants):
            raise Cause.BAD_REQUEST.error("two constants have the same name")
        limit, is_ensemble = self.site.max_result_bytes, declared.engine == ENSEMBLE
        turns = self._turns.setdefault(owner.party, asyncio.Lock())
        lookups = Lookups(self.ops, partial(self._describe, recipe), partial(self.dispatcher.ask, owner), limit, turns)
        graph, signature = await check(recipe.described, kinds, lookups, is_ensemble)
        if is_ensemble:
            graph, signature = ensembles.as_declared(graph, declared)
        arrays = {value: await store.copy_in(data) for value, data in recipe.constants if not isinstance(data, str)}
        engine = ENSEMBLE if is_ensemble else COMPUTATION
        description = Description(signature, False, True, "the models among its steps merge on their own", engine, {})
        parts = Parts(graph, Constants(store, owner, arrays), resident_ids, recipe.find_model)
        declared = declared._replace(labels={**graph.labels, **declared.labels})
        return Computation(name, number, description, declared, counters, limit, recipe.label, parts)

    async def _describe(self, recipe: Recipe, name: str, version: str) -> Model:
        if recipe.prepare_model is not None:
            await recipe.prepare_model(name)
        entry = recipe.find_model(name)
        if known := (await entry.find_once_loaded(version)).known:
            return known
        found, model, _ = await self.dispatcher.hold_model(entry, version, recipe.owner, Urgency())
        found.let_go()
        return model
