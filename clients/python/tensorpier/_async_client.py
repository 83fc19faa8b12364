"""The asyncio client."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorpier import _requests
from tensorpier._base_client import BaseClient, Timeout
from tensorpier._calls import Answer, Call
from tensorpier._connect import Wire
from tensorpier._requests import Params, Version
from tensorpier._retries import Attempts
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerStatus
from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Array, Shape


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments and calls. Cancelling a call drops its work on the server."""

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> dict[str, Array]:
        attempts = self._attempts(timeout)
        metadata = None
        if _requests.needs_metadata(inputs):
            metadata = await self._send(self._dialect.model_metadata(model, _requests.version_text(version)), attempts)
        return await self._send(
            _requests.infer(self._dialect, model, version, inputs, outputs, priority, metadata), attempts
        )

    async def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> list[Array]:
        outputs = await self._call(_requests.run_op(self._dialect, op, inputs, params, extras, priority), timeout)
        return list(outputs.values())

    async def op_shapes(
        self,
        op: str | int,
        shapes: Iterable[Iterable[int]],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[Shape]:
        return await self._call(_requests.op_shapes(self._dialect, op, shapes, params, extras), timeout)

    async def op_dtypes(
        self,
        op: str | int,
        dtypes: Iterable[DTypeLike],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[np.dtype[Any]]:
        return await self._call(_requests.op_dtypes(self._dialect, op, dtypes, params, extras), timeout)

    async def ops(self, *, timeout: Timeout = ...) -> list[OpSchema]:
        return await self._call(self._dialect.ops(), timeout)

    async def status(self, *, timeout: Timeout = ...) -> ServerStatus:
        return await self._call(self._dialect.status(), timeout)

    async def models(self, *, timeout: Timeout = ...) -> list[ModelState]:
        return await self._call(self._dialect.models(), timeout)

    async def model_metadata(self, model: str, *, version: Version = None, timeout: Timeout = ...) -> ModelMetadata:
        return await self._call(self._dialect.model_metadata(model, _requests.version_text(version)), timeout)

    async def load(self, model: str, *, timeout: Timeout = ...) -> None:
        await self._call(self._dialect.load(model), timeout)

    async def unload(self, model: str, *, timeout: Timeout = ...) -> None:
        await self._call(self._dialect.unload(model), timeout)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(self, wire: Wire) -> None:
        self._transport = wire.async_transport()

    async def _call(self, call: Call[Answer], timeout: Timeout) -> Answer:
        return await self._send(call, self._attempts(timeout))

    async def _send(self, call: Call[Answer], attempts: Attempts) -> Answer:
        while True:
            try:
                return call.read(await self._transport.send(call.request, attempts.time_left()))
            except OdlaError as error:
                await asyncio.sleep(attempts.pause_after(error))
