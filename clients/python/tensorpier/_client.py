"""The blocking client."""

import time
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


class Client(BaseClient):
    """A connection to a server, which threads may share.

    `timeout` is the default for each call, in seconds, retries included; None means no limit. `retries` bounds
    how often a retryable failure is tried again; None leaves that to the timeout. `name` is whose share of the
    device the calls draw on, `user@host` by default. A failed call raises `OdlaError`.
    """

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Iterable[str] | None = None,
        version: Version = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> dict[str, Array]:
        """Run a model. Arrays must have its element types; Python lists are converted to them."""
        attempts = self._attempts(timeout)
        metadata = None
        if _requests.needs_metadata(inputs):
            metadata = self._send(self._dialect.model_metadata(model, _requests.version_text(version)), attempts)
        return self._send(_requests.infer(self._dialect, model, version, inputs, outputs, priority, metadata), attempts)

    def run_op(
        self,
        op: str | int,
        inputs: Sequence[Any],
        params: Params = None,
        *,
        extras: Params = None,
        priority: int = 0,
        timeout: Timeout = ...,
    ) -> list[Array]:
        """Run an op, by name or number. `params` is a dict, or the bytes of its C struct with the rest in `extras`."""
        outputs = self._call(_requests.run_op(self._dialect, op, inputs, params, extras, priority), timeout)
        return list(outputs.values())

    def op_shapes(
        self,
        op: str | int,
        shapes: Iterable[Iterable[int]],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[Shape]:
        """An op's output shapes for these input shapes, or their upper bound where they depend on values."""
        return self._call(_requests.op_shapes(self._dialect, op, shapes, params, extras), timeout)

    def op_dtypes(
        self,
        op: str | int,
        dtypes: Iterable[DTypeLike],
        params: Params = None,
        *,
        extras: Params = None,
        timeout: Timeout = ...,
    ) -> list[np.dtype[Any]]:
        """An op's output dtypes for these input dtypes."""
        return self._call(_requests.op_dtypes(self._dialect, op, dtypes, params, extras), timeout)

    def ops(self, *, timeout: Timeout = ...) -> list[OpSchema]:
        """The schema of every op."""
        return self._call(self._dialect.ops(), timeout)

    def status(self, *, timeout: Timeout = ...) -> ServerStatus:
        return self._call(self._dialect.status(), timeout)

    def models(self, *, timeout: Timeout = ...) -> list[ModelState]:
        """Every version of every model, and whether it is ready."""
        return self._call(self._dialect.models(), timeout)

    def model_metadata(self, model: str, *, version: Version = None, timeout: Timeout = ...) -> ModelMetadata:
        return self._call(self._dialect.model_metadata(model, _requests.version_text(version)), timeout)

    def load(self, model: str, *, timeout: Timeout = ...) -> None:
        """Load or reload a model that the server can find, and wait until it is usable."""
        self._call(self._dialect.load(model), timeout)

    def unload(self, model: str, *, timeout: Timeout = ...) -> None:
        self._call(self._dialect.unload(model), timeout)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, wire: Wire) -> None:
        self._transport = wire.transport()

    def _call(self, call: Call[Answer], timeout: Timeout) -> Answer:
        return self._send(call, self._attempts(timeout))

    def _send(self, call: Call[Answer], attempts: Attempts) -> Answer:
        while True:
            try:
                return call.read(self._transport.send(call.request, attempts.time_left()))
            except OdlaError as error:
                time.sleep(attempts.pause_after(error))
