"""gRPC channels, blocking and for asyncio. A call's timeout is its gRPC deadline."""

import re
from functools import cache, cached_property
from typing import Any

import grpc

from tensorpier._calls import Endpoint, hung_up, reported_error, timed_out, tls_failed, unreachable
from tensorpier.protocol import headers
from tensorpier.protocol.errors import OdlaError

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # gRPC's own backoff grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
# gRPC reports every failure to connect as UNAVAILABLE, so only its text tells them apart.
_TLS_FAILURE = re.compile(r"SSL routines|verification check failed|not in peer certificate", re.IGNORECASE)
_HANG_UP = re.compile(r"socket closed|connection reset|broken pipe|end of TCP stream", re.IGNORECASE)


def _open(library: Any, endpoint: Endpoint) -> Any:
    if endpoint.tls is None:
        return library.insecure_channel(endpoint.address, _OPTIONS)
    authorities, chain, key = (None if file is None else file.read_bytes() for file in endpoint.tls)
    credentials = grpc.ssl_channel_credentials(authorities, key or chain, chain)
    return library.secure_channel(endpoint.address, credentials, _OPTIONS)


def _translate(failure: Any, endpoint: Endpoint) -> OdlaError:
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    code = failure.code()
    if headers.INFINI_STATUS in trailers:
        return reported_error(
            trailers[headers.ODLA_STATUS], trailers[headers.INFINI_STATUS], code.name, failure.details()
        )
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return timed_out()
    details = endpoint.without_key(failure.details() or "")
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return reported_error("", "", code.name, details)
    if _TLS_FAILURE.search(details):
        return tls_failed(endpoint.address, details)
    return hung_up(endpoint, details) if _HANG_UP.search(details) else unreachable(endpoint.address, details)


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        self._channel = _open(grpc, endpoint)
        self._method = cache(self._channel.unary_unary)

    def send(self, request: tuple[str, bytes], timeout: float | None) -> Any:
        method, message = request
        try:
            return self._method(method)(message, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as failure:
            raise _translate(failure, self._endpoint) from None

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        self._method = cache(lambda method: self._channel.unary_unary(method))

    @cached_property
    def _channel(self) -> Any:
        """Made on first use, because it belongs to the running loop."""
        return _open(grpc.aio, self._endpoint)

    async def send(self, request: tuple[str, bytes], timeout: float | None) -> Any:
        method, message = request
        try:
            return await self._method(method)(message, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as failure:
            raise _translate(failure, self._endpoint) from None

    async def close(self) -> None:
        await self._channel.close()
