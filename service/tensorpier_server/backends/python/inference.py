"""The tensors, requests, responses and errors of Triton's Python API."""

from __future__ import annotations

import contextlib
import enum
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier_server.backends.python import dlpack, link
from tensorpier_server.backends.python.link import Exchange
from tensorpier_server.backends.python.threads import serving
from tensorpier_server.ipc import instance_messages as messages
from tensorpier_server.ipc.instance_messages import CallReply, Extras, Failure

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array

RESPONSE_COMPLETE_FINAL = REQUEST_RELEASE_ALL = 1
REQUEST_RELEASE_RESCHEDULE = 2
# In the order of Triton's numbers, from 1.
NUMPY_TYPES: dict[str, Any] = {
    "TYPE_BOOL": bool,
    **{
        f"TYPE_{name.upper()}{bits}": getattr(np, f"{name}{bits}")
        for name in ("uint", "int")
        for bits in (8, 16, 32, 64)
    },
    **{f"TYPE_FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "TYPE_STRING": np.object_,
}
_NO_EXTRAS = Extras()


class TritonModelException(Exception):
    """What a model raises to fail, and what a wrong use of this API raises."""

    def message(self) -> str:
        return str(self)


def not_offered(name: str) -> TritonModelException:
    return TritonModelException(f"{name} of triton_python_backend_utils is not offered")


class _Code(enum.IntEnum):
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)


_CAUSES = {
    _Code.NOT_FOUND: "NOT_FOUND",
    _Code.INVALID_ARG: "BAD_REQUEST",
    _Code.UNAVAILABLE: "UNAVAILABLE",
    _Code.UNSUPPORTED: "NOT_OFFERED",
    _Code.ALREADY_EXISTS: "ALREADY_EXISTS",
    _Code.CANCELLED: "TIMEOUT",
}
_CODES = {cause: code for code, cause in _CAUSES.items()}
_CODES.update(BAD_SHAPE=_Code.INVALID_ARG, BAD_DTYPE=_Code.INVALID_ARG, QUEUE_FULL=_Code.UNAVAILABLE)


class TritonError:
    """The error of one response."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = _Code

    def __init__(self, message: object, code: _Code = _Code.INTERNAL) -> None:
        self._code = code
        self.failure = Failure(_CAUSES.get(code, "LIBRARY_FAILED"), str(message))

    @classmethod
    def of(cls, failure: Failure) -> TritonError:
        """A called model's error, which keeps its status if it is passed on."""
        error = cls(failure.message, _CODES.get(failure.cause, _Code.INTERNAL))
        error.failure = failure
        return error

    def message(self) -> str:
        return self.failure.message

    def code(self) -> _Code:
        return self._code

    __str__ = message


def numpy_to_triton_type(data_type: Any) -> int | None:
    types = [np.dtype(each) for each in NUMPY_TYPES.values()]
    dtype = np.dtype(object) if np.dtype(data_type).kind == "S" else np.dtype(data_type)
    return types.index(dtype) + 1 if dtype in types else None


class Tensor:
    """A named array. It is always in the host's memory."""

    made_for: int | None = None  # the request whose input it is

    def __init__(self, name: str, array: Array) -> None:
        if not isinstance(array, (np.ndarray, np.generic)):
            raise TypeError(f"Tensor {name!r} needs a numpy array, and not {type(array).__name__}")
        self._name, self._array = name, np.asarray(array)

    @staticmethod
    def from_dlpack(name: str, source: Any) -> Tensor:
        return Tensor(name, source.as_numpy() if isinstance(source, Tensor) else dlpack.to_array(source))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        if self._array.dtype.kind in "OSU":
            raise TritonModelException(f"DLPack cannot hold {self._name!r}, which is a tensor of strings")
        return dlpack.to_capsule(self._array)

    def __dlpack__(self, **_: object) -> Any:
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE


class InferenceResponse:
    """Outputs, or an error. Its `parameters` are kept, but reach no client."""

    def __init__(
        self, output_tensors: Iterable[Tensor] = (), error: TritonError | None = None, parameters: Any = None
    ) -> None:
        self._tensors, self._parameters = list(output_tensors), parameters
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"output_tensors must hold Tensors, and not {type(tensor).__name__}")

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return _as_json(self._parameters)

    def contents(self) -> tuple[dict[str, Array], Failure | None]:
        return {each.name(): each.as_numpy() for each in self._tensors}, self._error.failure if self._error else None


class InferenceResponseSender:
    """Sends a request's responses, from any thread."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._has_ended = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = flags == RESPONSE_COMPLETE_FINAL
        if self._has_ended:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if response is None and not final:
            raise TritonModelException("send needs a response, or the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL")
        self._has_ended = final
        outputs, failure = ({}, None) if response is None else response.contents()
        link.current.respond(self._exchange, outputs, failure, final or not link.current.decoupled)

    def is_cancelled(self) -> bool:
        return self._exchange.cancelled


class InferenceTrace:
    """A request's trace, which has no context to pass on."""

    def get_context(self, mode: str = "opentelemetry") -> None:
        return None


class PreferredMemory:
    """Is accepted and has no effect: a call's outputs are always in the host's memory."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.preferred_memory_type, self.preferred_device_id = preferred_memory_type, preferred_device_id


class InferenceRequest:
    """A request that the model is to answer, or one that it makes of another model."""

    exchange: Exchange | None = None  # of one that it is to answer
    sender: InferenceResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._inputs, self._outputs = list(inputs), list(map(str, requested_output_names))
        self._model, self._version = str(model_name), str(model_version) if int(model_version) >= 0 else ""
        sequence_id = str(correlation_id) if isinstance(correlation_id, str) else int(correlation_id)
        self._extras = Extras(str(request_id), json.loads(_as_json(parameters)), sequence_id, int(flags), int(timeout))

    @classmethod
    def received(cls, request: messages.Request, exchange: Exchange, model: str) -> InferenceRequest:
        self = cls.__new__(cls)
        self.exchange, self._model, self._version = exchange, model, ""
        self._outputs, self._extras = list(request.outputs), request.extras or _NO_EXTRAS
        self._inputs = _unpacked(request.inputs)
        for tensor in self._inputs:
            tensor.made_for = request.id
        return self

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._extras.id

    def correlation_id(self) -> int | str:
        return self._extras.sequence_id

    def flags(self) -> int:
        return self._extras.flags

    def set_flags(self, flags: int) -> None:
        self._extras = self._extras._replace(flags=int(flags))

    def timeout(self) -> int:
        return self._extras.timeout_microseconds

    def parameters(self) -> str:
        return _as_json(self._extras.parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        return self.exchange is not None and self.exchange.cancelled

    def set_release_flags(self, flags: int) -> None:
        if flags != REQUEST_RELEASE_ALL:
            raise not_offered("TRITONSERVER_REQUEST_RELEASE_RESCHEDULE")

    def get_response_sender(self) -> InferenceResponseSender:
        if self.exchange is None:
            raise TritonModelException("only a request that the model has received has a response sender")
        self.sender = self.sender or InferenceResponseSender(self.exchange)
        return self.sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        return self._stream() if decoupled else self._call().result()

    async def async_exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        import asyncio  # it is slow to import, and few models need it

        return self._stream() if decoupled else await asyncio.wrap_future(self._call())

    def _call(self) -> Future[InferenceResponse]:
        return _response_to(self._message(streamed=False))

    def _stream(self) -> ResponseIterator:
        link.current.send(message := self._message(streamed=True))
        return ResponseIterator(message.call)

    def _message(self, streamed: bool) -> messages.Call:
        owners = tuple({each.made_for for each in self._inputs if each.made_for is not None})
        inputs = link.current.codec.pack([(each.name(), each.as_numpy()) for each in self._inputs])
        number, batch = next(link.current.call_numbers), serving.get()
        # An input that the model has kept from an earlier batch does not say whom the call is for.
        on_behalf_of = tuple(each for each in owners if each in batch or not batch) or batch
        return messages.Call(
            number, on_behalf_of, self._model, self._version, inputs, self._outputs, self._extras, streamed
        )


class ResponseIterator:
    """The responses of a call to a decoupled model. The last one may be empty. Dropping it cancels the call."""

    def __init__(self, call: int) -> None:
        self._call = call
        self._has_ended = False

    def __iter__(self) -> Iterator[InferenceResponse]:
        return self

    def __next__(self) -> InferenceResponse:
        if self._has_ended:
            raise StopIteration
        reply = link.current.ask(messages.Next(self._call)).result()
        response = _opened(reply)
        if reply.final:
            self.cancel()
        return response

    def cancel(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            with contextlib.suppress(OSError, RuntimeError):
                link.current.send(messages.Drop(self._call))

    __del__ = cancel


def _response_to(call: messages.Call) -> Future[InferenceResponse]:
    """The reply is opened even if its caller has stopped waiting, as the engine holds its tensors until then."""
    response: Future[InferenceResponse] = Future()
    response.set_running_or_notify_cancel()

    def arrived(reply: Future[CallReply]) -> None:
        response.set_result(_opened(reply.result()))
        if any(tensor.place or tensor.laid_out for tensor in reply.result().outputs):
            link.current.send(messages.Drop(call.call))

    link.current.ask(call).add_done_callback(arrived)
    return response


def _opened(reply: CallReply) -> InferenceResponse:
    try:
        return InferenceResponse(_unpacked(reply.outputs), TritonError.of(reply.failure) if reply.failure else None)
    except Exception as error:
        return InferenceResponse(error=TritonError(error))


def _unpacked(tensors: list[messages.Packed]) -> list[Tensor]:
    return [Tensor(each.name, link.current.codec.unpack(each)) for each in tensors]


def _as_json(parameters: dict[str, Any] | str | None) -> str:
    return (parameters or "{}") if isinstance(parameters, str) else json.dumps(parameters or {}, separators=(",", ":"))
