"""A sequence of calls to a stateful model, for the blocking and the asyncio client."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from weakref import WeakSet

from tensorpier import _requests
from tensorpier._plans import Plan
from tensorpier._requests import Parameters, Version
from tensorpier._results import Outputs
from tensorpier._retries import Attempts, Timeout
from tensorpier._streams import Stream
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.parameters import SEQUENCE_END, SEQUENCE_ID, SEQUENCE_START
from tensorpier.protocol.tensors import Array

if TYPE_CHECKING:
    from tensorpier._async_client import AsyncClient
    from tensorpier._base_client import BaseClient
    from tensorpier._client import Client

_Client = TypeVar("_Client", bound="BaseClient")

_LARGEST_ID = 2**31 - 1  # so that it fits any model's control input
_CLOSING_SECONDS, _CLOSING_RETRIES = 5.0, 2
_UNKNOWN_SEQUENCE = "must specify the START flag"  # Triton's words, which the server repeats


class _BaseSequence(Generic[_Client]):
    def __init__(self, client: _Client, model: str, version: Version, sequence_id: int | str | None) -> None:
        _requests.require_name(model)
        if sequence_id is None:
            sequence_id = 1 + secrets.randbelow(_LARGEST_ID)
        elif not sequence_id or isinstance(sequence_id, bool) or not isinstance(sequence_id, Integral | str):
            raise Cause.BAD_REQUEST.error(f"a sequence's id is a number above 0 or a string, but {sequence_id!r} came")
        self.id = sequence_id if isinstance(sequence_id, str) else int(sequence_id)
        self._client, self._model, self._version = client, model, version
        self._was_sent = self._has_started = self._has_ended = False

    def _infer(
        self,
        inputs: Mapping[str, Any],
        end: bool,
        outputs: Iterable[str] | None,
        parameters: Parameters,
        priority: int,
        timeout: Timeout,
    ) -> Plan[Outputs[Any]]:
        client, parameters = self._client, self._parameters(parameters, end)
        with self._noting(end):
            attempts = client._attempts(timeout)
            return (
                yield from client._infer(
                    self._model, inputs, outputs, self._version, priority, False, parameters, attempts
                )
            )

    def _stream(
        self,
        inputs: Mapping[str, Any],
        end: bool,
        outputs: Iterable[str] | None,
        parameters: Parameters,
        priority: int,
        timeout: float | None,
    ) -> Plan[Stream]:
        parameters = self._parameters(parameters, end)
        return self._client._stream(self._model, inputs, outputs, self._version, priority, parameters, timeout)

    def _parameters(self, custom: Parameters, end: bool) -> Parameters:
        if self._has_ended:
            raise Cause.BAD_REQUEST.error("the sequence has ended")
        flags = {SEQUENCE_START: not self._has_started, SEQUENCE_END: bool(end)}
        return {**_requests.custom_parameters(custom), SEQUENCE_ID: self.id, **flags}

    @contextlib.contextmanager
    def _noting(self, end: bool) -> Iterator[None]:
        """Around a call. After a first one that fails, the next starts the sequence again."""
        self._was_sent = True
        try:
            yield
        except OdlaError as error:
            if self._has_started and error.cause is Cause.BAD_REQUEST and _UNKNOWN_SEQUENCE in str(error):
                raise Cause.EVICTED.error(f"the server no longer has sequence {self.id!r}") from error
            raise
        self._has_started, self._has_ended = True, self._has_ended or end

    def _close(self) -> Plan[None]:
        is_open, self._has_ended = self._was_sent and not self._has_ended, True
        if is_open:
            parameters: Parameters = {SEQUENCE_ID: self.id, SEQUENCE_END: True}
            attempts = Attempts(_CLOSING_SECONDS, _CLOSING_RETRIES)
            with contextlib.suppress(OdlaError):  # it also ends once it has been idle
                yield from self._client._infer(self._model, {}, None, self._version, 0, False, parameters, attempts)


class Sequence(_BaseSequence["Client"]):
    """Calls that share a model's state, and run in order. Leaving its `with` block ends it."""

    def __init__(self, client: "Client", model: str, version: Version, sequence_id: int | str | None) -> None:
        super().__init__(client, model, version, sequence_id)
        self._turn = threading.Lock()  # a call holds it until its first response
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Outputs[Array]:
        """The first call starts the sequence, and one with `end` is its last."""
        with self._turn:
            return self._client._follow(self._infer(inputs, end, outputs, parameters, priority, timeout))

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Generator[Outputs[Array], None, None]:
        """`infer`, with any number of responses."""

        def read() -> Generator[Outputs[Array], None, None]:
            with self._turn:
                plan = self._stream(inputs, end, outputs, parameters, priority, timeout)
                with self._noting(end=False):
                    first = next(responses := self._client._read(plan), None)
            with contextlib.closing(responses), self._noting(end):
                if first is not None:
                    yield first
                    yield from responses

        self._streams.add(stream := read())
        return stream

    def close(self) -> None:
        """End the sequence on the server, without running the model, unless a call has ended it."""
        for stream in list(self._streams):
            if not stream.gi_running:  # type: ignore[attr-defined]
                stream.close()
        self._client._follow(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSequence(_BaseSequence["AsyncClient"]):
    """`Sequence` for asyncio. Calls that overlap run in the order in which they began."""

    def __init__(self, client: "AsyncClient", model: str, version: Version, sequence_id: int | str | None) -> None:
        super().__init__(client, model, version, sequence_id)
        self._turn = asyncio.Lock()
        self._streams: WeakSet[AsyncGenerator[Any, None]] = WeakSet()

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> Outputs[Array]:
        async with self._turn:
            return await self._client._follow(self._infer(inputs, end, outputs, parameters, priority, timeout))

    def stream(
        self,
        inputs: Mapping[str, Any],
        *,
        end: bool = False,
        outputs: Iterable[str] | None = None,
        parameters: Parameters = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> AsyncGenerator[Outputs[Array], None]:
        async def read() -> AsyncGenerator[Outputs[Array], None]:
            async with self._turn:
                plan = self._stream(inputs, end, outputs, parameters, priority, timeout)
                with self._noting(end=False):
                    first = await anext(responses := self._client._read(plan), None)
            async with contextlib.aclosing(responses):
                with self._noting(end):
                    if first is not None:
                        yield first
                        async for following in responses:
                            yield following

        self._streams.add(stream := read())
        return stream

    async def close(self) -> None:
        for stream in list(self._streams):
            if not stream.ag_running:  # type: ignore[attr-defined]
                await stream.aclose()
        await self._client._follow(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
