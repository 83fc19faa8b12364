"""What stands for `Engine`, `Admin` and `Regions` in a front end's own process."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.api.processes.engine_link import EngineLink
from tensorpier_server.api.processes.messages import Config, ServiceName
from tensorpier_server.api.region import Region
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelRequest, Response
from tensorpier_server.engine.responses import OnEarlier
from tensorpier_server.executor.pinned_inputs import all_inline
from tensorpier_server.telemetry.requests import is_counted, is_logged
from tensorpier_server.tenants.in_flight import BytesInFlight
from tensorpier_server.tenants.registry import TenantRegistry
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tally import Tallies
from tensorpier_server.tenants.tenant import Caller, Tenant


class _Proxy:
    """Forwards each method that it lacks to the engine's process."""

    _service: ServiceName

    def __init__(self, link: EngineLink) -> None:
        self._link = link

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._link.call, self._service, method)


class EngineProxy(_Proxy):
    """An `Engine` that admits requests in this process, and runs them in the engine's."""

    _service = "engine"
    stream = Engine.stream

    def __init__(self, link: EngineLink, config: Config, tallies: Tallies) -> None:
        super().__init__(link)
        self.max_request = config.settings.max_request
        self.in_flight = BytesInFlight(config.bytes_in_flight, tallies)
        self.tally = tallies.named
        self.is_traced = config.is_traced
        self._tenants = TenantRegistry()
        self.identify = self._tenants.identify
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.settings, self.in_flight.limit = config.settings, config.bytes_in_flight
        self._tenants.configure(config.settings, config.tenant_numbers)
        self.has_keys = self._tenants.has_keys

    def allocate(self, size: int, to_keep: bool) -> Array:
        """The engine copies what it keeps, so that a resident tensor outlasts this process."""
        return self._link.arena.stage(size)

    def record(self, context: RequestContext, error: OdlaError | None) -> None:
        if is_counted(context, error):
            self._link.note_ended(context, error, is_logged(self.settings, error))

    def infer(
        self, request: ModelRequest, context: RequestContext, on_earlier: OnEarlier | None = None
    ) -> Awaitable[Response]:
        if all_inline(inputs := request.inputs):
            return self._link.infer(request, inputs, context, on_earlier)
        return self._link.call("engine", "infer", request, context, on_earlier=on_earlier)


class AdminProxy(_Proxy):
    """An `Admin` in the engine's process. The bytes of uploads reach it in shared memory."""

    _service = "admin"

    async def load(self, tenant: Tenant, name: str, config_json: str | None, files: Mapping[str, bytes]) -> None:
        shared = {path: _SharedBytes(data) for path, data in files.items()}
        await self._link.call("admin", "load", tenant, name, config_json, shared)

    async def write_upload(self, tenant: Tenant, upload_id: str, position: int, offset: int, chunk: bytes) -> None:
        await self._link.call("admin", "write_upload", tenant, upload_id, position, offset, _SharedBytes(chunk))


class _SharedBytes(NamedTuple):
    """Bytes that travel as a tensor does, and arrive as a memoryview."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return memoryview, (np.frombuffer(self.data, np.uint8),)


class RegionsProxy(_Proxy):
    """The `Regions` in the engine's process. Each is opened here at its first use."""

    _service = "regions"

    def __init__(self, link: EngineLink) -> None:
        super().__init__(link)
        self._found: dict[tuple[Hashable, str], Region] = {}
        # The socket for descriptors holds few, so a tenant asks for one at a time.
        self._asking: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def find(self, caller: Caller, name: str) -> Region:
        if (region := self._found.get(key := (caller.principal, name))) is None:
            async with self._asking.setdefault(caller.tenant, asyncio.Lock()):
                found = self._found  # if `forget` comes meanwhile, the answer may be out of date
                region = found[key] = found.get(key) or await self._link.call("regions", "find", caller, name)
        return region

    def forget(self) -> None:
        self._found = {}
