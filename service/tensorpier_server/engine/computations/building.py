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
from tensorpier_server.spec.description import Description, RowVerdict
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Caller
from tensorpier_server.tenants.turns import next_turn


class BuildSpec(NamedTuple):
    """What a computation is built from: its description, its constants, and where its steps' models are found."""

    described: document.Computation
    constants: Inputs
    owner: Caller
    find_model: Callable[[str], ModelEntry]
    config: ModelConfig = ModelConfig()
    label: str = ""  # unless it is called what a model would be
    prepare_model: Callable[[str], Awaitable[None]] | None = None


@dataclass(eq=False)
class Builder:
    """Checks a description against the server's ops and models, and makes a `Computation` of it."""

    submitter: JobSubmitter
    ops: OpCatalogue
    load_context: ModelLoadContext
    _turns: WeakValueDictionary[Hashable, asyncio.Lock] = field(default_factory=WeakValueDictionary)  # by principal

    async def build(self, spec: BuildSpec, name: str, number: str, counters: Counters) -> Computation:
        store, owner, config = self.submitter.residents, spec.owner, spec.config
        resident_ids = {value: data for value, data in spec.constants if isinstance(data, str)}
        with PinnedInputs(store, owner.tenant, spec.constants) as pinned:
            kinds = {
                value: Kind(array.dtype, array.shape, None if value in resident_ids else array)
                for value, array in pinned.inputs
            }
        if len(kinds) < len(spec.constants):
            raise Cause.BAD_REQUEST.error("two constants have the same name")
        limit, is_ensemble = self.load_context.max_result_bytes, config.backend == ENSEMBLE
        turns = self._turns.setdefault(owner.principal, asyncio.Lock())
        context = RequestContext(owner, self.submitter.scheduler.clock())
        context.known_id, query = current_id(), partial(self.submitter.query, context)
        lookups = Lookups(self.ops, partial(self._describe, spec, context), query, limit, turns, owner.tenant)
        graph, signature = await check(spec.described, kinds, lookups, is_ensemble)
        if is_ensemble:
            graph, signature = ensembles.as_declared(graph, config)
        arrays = {}
        for value, data in spec.constants:
            if not isinstance(data, str):
                await next_turn()
                arrays[value] = await store.copy_in(data)
        backend = ENSEMBLE if is_ensemble else COMPUTATION
        description = Description(
            signature, RowVerdict.MIXED, "the models among its steps are batched on their own", backend, {}
        )
        parts = Parts(graph, Constants(store, owner, arrays), resident_ids, spec.find_model)
        config = config._replace(labels={**graph.labels, **config.labels})
        return Computation(name, number, description, config, counters, limit, spec.label, parts)

    async def _describe(self, spec: BuildSpec, context: RequestContext, name: str, version: str) -> Model:
        if spec.prepare_model is not None:
            await spec.prepare_model(name)
        entry = spec.find_model(name)
        if known := (await entry.find_once_loaded(version)).known:
            return known
        with await self.submitter.pin_model(entry, version, context) as model:
            return model
