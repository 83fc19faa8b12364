"""The engine, as the scheduler needs it for the calls that Python models make."""

import asyncio
import contextlib
from collections.abc import Sequence

from tensorpier.protocol.tensors import Array
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelRequest
from tensorpier_server.registry.catalogue import Catalogue
from tensorpier_server.spec.jobs import JobResult, OnPartial, Timing
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import Tenant

# Models load side by side, and may ask after one another in `initialize`. So one that is loading is waited for a while.
_LOADING_SECONDS = 30.0


class ModelCalls:
    """Runs the operator's models for a Python model."""

    def __init__(self, engine: Engine, models: Catalogue) -> None:
        self._engine = engine
        self._models = models

    async def infer(
        self,
        model: str,
        version: str,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[str],
        context: RequestContext,
        on_partial: OnPartial | None,
    ) -> JobResult:
        request = ModelRequest(model, version, inputs, outputs)
        on_earlier = None if on_partial is None else lambda earlier: on_partial(earlier.outputs)
        last = await self._engine.infer_for_model(request, context, on_earlier)
        return JobResult(last.outputs, last.queue_seconds or 0.0, last.device_seconds or 0.0, Timing(0.0, 0.0, 0.0))

    async def require_ready(self, tenant: Tenant, model: str, version: str) -> None:
        entry = self._models.operators_entry(tenant, model)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(entry.find_once_loaded(version), _LOADING_SECONDS)
        entry.find(version).steps()
