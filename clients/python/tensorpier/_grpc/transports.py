"""gRPC channels, blocking and for asyncio. A call's timeout is its gRPC deadline."""

import asyncio
import math
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from functools import cache, cached_property
from typing import Any, TypeAlias

import grpc

from tensorpier._calls import (
    ConnectionLostError,
    Endpoint,
    Headers,
    UnreachableError,
    reported_error,
    timed_out,
    tls_failed,
    with_tls_hint,
)
from tensorpier._grpc.conversations import Conversation, SingleCall
from tensorpier._stops import Stop, stopped_by
from tensorpier.protocol import headers
from tensorpier.protocol.errors import Cause, OdlaError

_Request: TypeAlias = tuple[str, bytes] | Callable[[], Conversation]
_Metadata: TypeAlias = tuple[tuple[str, str], ...]

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # gRPC's own backoff grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A server that restarts may have a new address, and gRPC would look its name up only every 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Servers and gateways hang up on pings less than 5 minutes apart. The timeout is for unacknowledged writes too,
    # so calls do not go on failing on a connection whose other end has vanished.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Or a forked child's new channel could be given its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
]
# gRPC reports the end of a cancelled call to its event loop a moment later, and logs an error if that has closed.
_LAST_EVENTS_SECONDS = 0.02
# gRPC reports every failure to connect as UNAVAILABLE, so only its text tells them apart.
_TLS_FAILURE = re.compile(r"SSL routines|verification check failed|not in peer certificate", re.IGNORECASE)
_NOT_CONNECTED = re.compile(r"failed to connect to all addresses|DNS resolution|errors resolving", re.IGNORECASE)
_HANG_UP = re.compile(r"socket closed|connection reset|broken pipe|end of TCP stream", re.IGNORECASE)
# asyncio's gRPC puts this in place of a stream's status, if a write comes just after the stream's end.
_STATUS_LOST = "Internal error from Core"
# gRPC's timers may end a call this much before ours would.
_EARLY_SECONDS = 0.005


def _open(library: Any, endpoint: Endpoint, *more: tuple[str, int]) -> Any:
    # gRPC would follow `http_proxy` even to this host, and so reach the proxy's own ports.
    options = [*_OPTIONS, *more, ("grpc.enable_http_proxy", int(not endpoint.is_this_host))]
    if endpoint.tls is None:
        return library.insecure_channel(endpoint.address, options)
    tls = endpoint.tls
    if not (authorities := tls.authorities()):  # gRPC would take that to mean its own list
        raise tls_failed(endpoint.address, "no authority is trusted; give ca_file, or set SSL_CERT_FILE")
    chain, key = (None if file is None else file.read_bytes() for file in (tls.cert_file, tls.key_file))
    credentials = grpc.ssl_channel_credentials(authorities, key or chain, chain)
    return library.secure_channel(endpoint.address, credentials, options)


def _closed() -> OdlaError:
    return Cause.BAD_REQUEST.error("the client is closed")


def _translate(failure: Any, endpoint: Endpoint) -> OdlaError:
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    code = failure.code()
    if headers.INFINI_STATUS in trailers:
        return reported_error(
            trailers[headers.ODLA_STATUS],
            trailers[headers.INFINI_STATUS],
            code.name,
            failure.details(),
            trailers.get(headers.REQUEST_ID, ""),
            trailers.get(headers.RETRY_AFTER_MS, 0),
        )
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out()
    details = endpoint.without_key(failure.details() or "")
    # The second is a reply that a gateway ended without trailers, as its replica died.
    if (code is grpc.StatusCode.INTERNAL and details == _STATUS_LOST) or details.startswith("Stream removed (Data"):
        return ConnectionLostError.at(endpoint.address, "the stream broke off")
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return reported_error("", "", code.name, details)
    if _TLS_FAILURE.search(details):
        return tls_failed(endpoint.address, details)
    kind = UnreachableError if _NOT_CONNECTED.search(details) else ConnectionLostError
    return kind.at(endpoint.address, with_tls_hint(endpoint, details) if _HANG_UP.search(details) else details)


def _receive(call: Any, conversation: Conversation, stop: Stop | None) -> Conversation:
    try:
        with stopped_by(stop, call.cancel):
            for message in call:
                conversation.receive(message)
    finally:
        call.cancel()
    return conversation


class GrpcTransport:
    """One blocking channel, which threads share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        self._closed = False
        self._inherited: list[Any] = []
        self._connect()

    def _connect(self) -> None:
        # Without this option, a streamed reply passes through a thread that is started for it.
        self._channel = _open(grpc, self._endpoint, ("SingleThreadedUnaryStream", 1))
        self._streamed_method = cache(self._channel.unary_stream)
        self._method = cache(self._channel.unary_unary)
        self._owner = os.getpid()

    def _require_open(self) -> None:
        if self._closed:
            raise _closed()
        if self._owner != os.getpid():  # after a fork, to use or destroy the parent's channel may hang
            self._inherited.append(self._channel)
            self._connect()

    def stream(
        self, request: tuple[str, bytes], fields: Headers, timeout: float | None, stop: Stop | None
    ) -> Generator[bytes, None, None]:
        self._require_open()
        metadata = (*self._metadata, *fields.items())
        call = self._streamed_method(request[0])(request[1], timeout=timeout, metadata=metadata)
        try:
            with stopped_by(stop, call.cancel):
                yield from call
        except grpc.RpcError as failure:
            raise _closed() if self._closed else _translate(failure, self._endpoint) from None
        except ValueError:  # what gRPC raises at a read on a closed channel
            raise _closed() from None
        finally:
            if not self._closed:
                call.cancel()

    def send(self, request: _Request, fields: Headers, timeout: float | None, stop: Stop | None) -> Any:
        self._require_open()
        metadata = (*self._metadata, *fields.items())
        try:
            if not isinstance(request, tuple):
                return self._converse(request(), metadata, timeout, stop)
            method, message = request
            if stop is None:
                return self._method(method)(message, timeout=timeout, metadata=metadata)
            call = self._method(method).future(message, timeout=timeout, metadata=metadata)
            with stop.by(call.cancel):
                return call.result()
        except grpc.FutureCancelledError:
            raise timed_out() from None
        except grpc.RpcError as failure:
            raise timed_out() if stop is not None and stop.requested else _translate(failure, self._endpoint) from None

    def _converse(
        self, conversation: Conversation, metadata: _Metadata, timeout: float | None, stop: Stop | None
    ) -> Conversation:
        if isinstance(conversation, SingleCall):
            begin = self._streamed_method(conversation.method)
            return _receive(begin(conversation.request, timeout=timeout, metadata=metadata), conversation, stop)
        more, over = threading.Event(), threading.Event()
        conversation.wake = lambda: None if more.is_set() else more.set()

        def messages() -> Iterator[bytes]:
            while not conversation.ended and not over.is_set():
                if (message := conversation.next_message()) is not None:
                    yield message
                elif not conversation.ended:
                    more.wait()
                    more.clear()

        call = self._channel.stream_stream(conversation.method)(messages(), timeout=timeout, metadata=metadata)
        try:
            return _receive(call, conversation, stop)
        finally:
            over.set()
            more.set()

    def close(self) -> None:
        self._closed = True
        if self._owner == os.getpid():
            self._channel.close()


class AsyncGrpcTransport:
    """One asyncio channel."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        self._closed = False
        self._method = cache(lambda method: self._channel.unary_unary(method))
        self._streamed_method = cache(lambda method: self._channel.unary_stream(method))

    @cached_property
    def _channel(self) -> Any:
        """Made on first use, because it belongs to the running loop."""
        return _open(grpc.aio, self._endpoint)

    async def send(self, request: _Request, fields: Headers, timeout: float | None) -> Any:
        if self._closed:
            raise _closed()
        metadata = (*self._metadata, *fields.items())
        try:
            if not isinstance(request, tuple):
                return await self._converse_until(request(), metadata, timeout)
            method, message = request
            return await self._method(method)(message, timeout=timeout, metadata=metadata)
        except grpc.RpcError as failure:
            raise _translate(failure, self._endpoint) from None

    async def stream(
        self, request: tuple[str, bytes], fields: Headers, timeout: float | None
    ) -> AsyncGenerator[bytes, None]:
        if self._closed:
            raise _closed()
        metadata = (*self._metadata, *fields.items())
        call = self._streamed_method(request[0])(request[1], timeout=timeout, metadata=metadata)
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                yield message
        except grpc.RpcError as failure:
            raise _translate(failure, self._endpoint) from None
        finally:
            call.cancel()

    async def _converse_until(
        self, conversation: Conversation, metadata: _Metadata, timeout: float | None
    ) -> Conversation:
        """If a stream ends during a write, gRPC loses its status, or cancels whoever is reading."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout - _EARLY_SECONDS
        try:
            async with asyncio.timeout(timeout):
                return await self._converse(conversation, metadata, timeout)
        except TimeoutError:
            raise timed_out() from None
        except grpc.aio.AioRpcError as failure:
            if failure.details() == _STATUS_LOST and time.monotonic() >= deadline:
                raise timed_out() from None
            raise
        except asyncio.CancelledError:
            if self._closed or ((task := asyncio.current_task()) is not None and task.cancelling()):
                raise
            raise (
                timed_out()
                if time.monotonic() >= deadline
                else ConnectionLostError.at(self._endpoint.address, "the stream ended")
            ) from None

    async def _converse(self, conversation: Conversation, metadata: _Metadata, timeout: float | None) -> Conversation:
        more = asyncio.Event()
        conversation.wake = more.set

        async def messages() -> AsyncIterator[bytes]:
            while not conversation.ended:
                if (message := conversation.next_message()) is not None:
                    yield message
                elif not conversation.ended:
                    await more.wait()
                    more.clear()

        def begin(requests: Any) -> Any:
            return self._channel.stream_stream(conversation.method)(requests, timeout=timeout, metadata=metadata)

        if isinstance(conversation, SingleCall):
            method = self._streamed_method(conversation.method)
            call = method(conversation.request, timeout=timeout, metadata=metadata)
        else:
            call = begin(messages())
        try:
            async for message in call:
                conversation.receive(message)
        except grpc.aio.AioRpcError as failure:
            # A refusal of the method or the key shows on an empty stream too.
            if failure.details() == _STATUS_LOST and not isinstance(conversation, SingleCall):
                await (call := begin(iter(()))).read()
            raise
        finally:
            call.cancel()
            conversation.ended = True
            more.set()
        return conversation

    async def close(self) -> None:
        self._closed = True
        if "_channel" in vars(self):
            await self._channel.close()
            await asyncio.sleep(_LAST_EVENTS_SECONDS)
