"""The asyncio client."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Literal, NoReturn, Self, Unpack, overload

import numpy as np
from numpy.typing import DTypeLike

from tensorpier import _computations, _requests, _text, _uploads
from tensorpier._base_client import BaseClient
from tensorpier._calls import Call, Kept, Result
from tensorpier._computations import AsyncComputation, Source
from tensorpier._connect import Wire
from tensorpier._following import follow_async, send_async
from tensorpier._leases import Leases
from tensorpier._map.maps import DEFAULT_WINDOW, Items, Map
from tensorpier._plans import Plan
from tensorpier._remote.modules import AsyncRemoteModule, BatchAxis, FreeAxes, create_module
from tensorpier._requests import InferOptions, OpOptions, Parameters, Version
from tensorpier._resident import AsyncResidentTensor
from tensorpier._results import OutputList, Outputs
from tensorpier._retries import Timeout
from tensorpier._sequences import AsyncSequence
from tensorpier._streams import Stream
from tensorpier._text import Prompt, Sampling
from tensorpier._usage import Moment, moment_text
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerDevices, ServerStatus, UsageReport
from tensorpier.protocol.op_call import Params
from tensorpier.protocol.overview import Overview
from tensorpier.protocol.residency import Residency
from tensorpier.protocol.tensors import Array, Shape


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments and calls. Cancelling a call drops its work on the server."""

    _keeper: asyncio.Task[None] | None = None

    @property
    def xp(self) -> NoReturn:
        raise AttributeError("only a Client has xp: the array API's calls, such as bool(x), cannot be awaited")

    @overload
    async def infer(
        self, model: str, inputs: Mapping[str, Any], *, keep: Literal[False] = False, **options: Unpack[InferOptions]
    ) -> Outputs[Array]: ...

    @overload
    async def infer(
        self, model: str, inputs: Mapping[str, Any], *, keep: Literal[True] | str, **options: Unpack[InferOptions]
    ) -> Outputs[AsyncResidentTensor]: ...

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        parameters: Parameters = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> Outputs[Any]:
        custom, attempts = (
            None if parameters is None else _requests.custom_parameters(parameters),
            self._attempts(timeout),
        )
        return await self._follow(self._infer(model, inputs, outputs, version, priority, keep, custom, attempts))

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> AsyncGenerator[Outputs[Array], None]:
        """For `async for`."""
        custom = _requests.custom_parameters(parameters)
        return self._read(self._stream(model, inputs, outputs, version, priority, custom, timeout))

    async def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Array:
        call = _text.embed(texts, dimensions, prompt_name, truncate)
        return await self._follow(self._infer_text(model, call, version, priority, timeout))

    async def rerank(
        self,
        model: str,
        query: str,
        documents: str | Iterable[str],
        *,
        truncate: bool = False,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Array:
        call = _text.rerank(query, documents, truncate)
        return await self._follow(self._infer_text(model, call, version, priority, timeout))

    def generate(
        self,
        model: str,
        prompt: Prompt,
        *,
        version: Version = None,
        priority: int = 0,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncGenerator[str, None]:
        """For `async for`."""
        call = _text.generate(prompt, sampling)
        responses = self.stream(
            model, call.inputs, outputs=[call.output], version=version, priority=priority, timeout=timeout
        )
        return _text.pieces_async(responses)

    def sequence(self, model: str, *, version: Version = None, id: int | str | None = None) -> AsyncSequence:
        """For `async with`."""
        return AsyncSequence(self, model, version, id)

    @overload
    async def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        keep: Literal[False] = False,
        **options: Unpack[OpOptions],
    ) -> OutputList[Array]: ...

    @overload
    async def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        keep: Literal[True] | str,
        **options: Unpack[OpOptions],
    ) -> OutputList[AsyncResidentTensor]: ...

    async def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
    ) -> OutputList[Any]:
        work = _requests.run_op(op, params, extras, priority, keep)(inputs)
        outputs = await self._follow(self._carry(work, self._attempts(timeout)))
        return outputs.in_order()

    def map(
        self,
        model: str,
        inputs: Items[Mapping[str, Any]],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
        window: int = DEFAULT_WINDOW,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Any, None]:
        """For `async for`."""
        each = Map(self, inputs, keep, timeout, window, progress, return_exceptions)
        return each.of_model(model, version, outputs, priority, keep).on_tasks(self._follow)

    def map_op(
        self,
        op: str | int,
        inputs: Items[Sequence[Any]],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        keep: bool | str = False,
        timeout: Timeout = ...,
        window: int = DEFAULT_WINDOW,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Any, None]:
        each = Map(self, inputs, keep, timeout, window, progress, return_exceptions)
        return each.of_op(op, params, extras, priority, keep).on_tasks(self._follow)

    async def put(
        self, array: Any, *, residency: str = Residency.PERSISTENT, timeout: Timeout = ...
    ) -> AsyncResidentTensor:
        work = _requests.put(array, residency)
        kept: Outputs[AsyncResidentTensor] = await self._follow(self._carry(work, self._attempts(timeout)))
        return kept.in_order()[0]

    async def computation(self, source: Source, *, timeout: Timeout = ...) -> AsyncComputation:
        """The function is a plain one, as for `Client`. It runs on a thread."""
        loop = asyncio.get_running_loop()

        def ask(call: Call[Result]) -> Result:
            return asyncio.run_coroutine_threadsafe(self._call(call, timeout), loop).result()

        return await self._follow(_computations.create(AsyncComputation, self, source, ask, timeout))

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

    async def devices(self, *, timeout: Timeout = ...) -> ServerDevices:
        return await self._call(self._dialect.devices(), timeout)

    async def usage(self, *, since: Moment = None, until: Moment = None, timeout: Timeout = ...) -> list[UsageReport]:
        return await self._call(self._dialect.usage(moment_text("since", since), moment_text("until", until)), timeout)

    async def overview(self, *, timeout: Timeout = ...) -> Overview:
        return await self._call(self._dialect.overview(), timeout)

    async def models(self, *, timeout: Timeout = ...) -> list[ModelState]:
        return await self._call(self._dialect.models(), timeout)

    async def model_metadata(self, model: str, *, version: Version = None, timeout: Timeout = ...) -> ModelMetadata:
        return await self._call(self._dialect.model_metadata(model, _requests.version_text(version)), timeout)

    async def load(self, model: str, *, timeout: Timeout = ...) -> None:
        await self._call(self._dialect.load(model), timeout)

    async def upload(
        self, path: str | os.PathLike[str], *, name: str | None = None, progress: bool = True, timeout: Timeout = ...
    ) -> str:
        return await self._follow(
            _uploads.upload(self._dialect, path, name, progress, partial(self._attempts, timeout))
        )

    async def remote(
        self,
        module: Any,
        example: Any,
        *,
        batch_axis: BatchAxis = 0,
        free_axes: FreeAxes = (),
        progress: bool = True,
        timeout: Timeout = ...,
    ) -> AsyncRemoteModule:
        plan = create_module(AsyncRemoteModule, self, module, example, batch_axis, free_axes, progress, timeout)
        return await self._follow(plan)

    async def unload(self, model: str, *, timeout: Timeout = ...) -> None:
        await self._call(self._dialect.unload(model), timeout)

    async def pin(self, model: str, version: int | str, *, timeout: Timeout = ...) -> None:
        await self._call(_requests.pin(self._dialect, model, version), timeout)

    async def unpin(self, model: str, *, timeout: Timeout = ...) -> None:
        await self._call(self._dialect.unpin(model), timeout)

    async def close(self) -> None:
        self._end_calls()
        if self._keeper is not None and self._keeper.cancel():
            await asyncio.wait([self._keeper])
        try:
            await self._follow(self._end_leases())
        finally:
            await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(self, wire: Wire) -> None:
        self._transport = wire.async_transport()

    async def _call(self, call: Call[Result], timeout: Timeout) -> Result:
        return await send_async(self._transport, call, self._attempts(timeout))

    async def _follow(self, plan: Plan[Result]) -> Result:
        return await follow_async(self._transport, plan)

    async def _read(self, plan: Plan[Stream]) -> AsyncGenerator[Outputs[Any], None]:
        async with contextlib.aclosing((await self._follow(plan)).read_async(self._transport)) as responses:
            async for outputs in responses:
                yield outputs

    def _handle(self, kept: Kept, leases: Leases, residency: str) -> AsyncResidentTensor:
        return AsyncResidentTensor(kept, self, leases)

    def _start_keeper(self, leases: Leases) -> None:
        # With the caller's context, every renewal would join the trace that happened to start it.
        self._keeper = asyncio.create_task(self._keep_leases(leases), name="tensorpier-leases", context=Context())

    async def _keep_leases(self, leases: Leases) -> None:
        while leases.keeper_is_needed():
            await self._follow(leases.upkeep())
            await asyncio.sleep(leases.pause())
