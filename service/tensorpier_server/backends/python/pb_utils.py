"""What a model imports as `triton_python_backend_utils`, or as `c_python_backend_utils`."""

from __future__ import annotations

import enum
import logging
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorpier_server.backends.python import inference, link
from tensorpier_server.backends.python.auto_complete import ModelConfig as ModelConfig
from tensorpier_server.backends.python.inference import InferenceRequest as InferenceRequest
from tensorpier_server.backends.python.inference import InferenceResponse as InferenceResponse
from tensorpier_server.backends.python.inference import InferenceResponseSender as InferenceResponseSender
from tensorpier_server.backends.python.inference import InferenceTrace as InferenceTrace
from tensorpier_server.backends.python.inference import PreferredMemory as PreferredMemory
from tensorpier_server.backends.python.inference import ResponseIterator as ResponseIterator
from tensorpier_server.backends.python.inference import Tensor as Tensor
from tensorpier_server.backends.python.inference import TritonError as TritonError
from tensorpier_server.backends.python.inference import TritonModelException as TritonModelException
from tensorpier_server.backends.python.inference import numpy_to_triton_type as numpy_to_triton_type
from tensorpier_server.backends.python.tensors import as_bytes, dtype_named
from tensorpier_server.backends.python.threads import serving
from tensorpier_server.ipc import instance_messages as messages

if TYPE_CHECKING:
    from tensorpier.protocol.tensors import Array

TRITON_STRING_TO_NUMPY = inference.NUMPY_TYPES
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = messages.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = messages.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = inference.RESPONSE_COMPLETE_FINAL
TRITONSERVER_REQUEST_RELEASE_ALL = inference.REQUEST_RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = inference.REQUEST_RELEASE_RESCHEDULE
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 2
_STRING_LENGTH = struct.Struct("<I")


def __getattr__(name: str) -> Any:
    raise AttributeError(str(inference.not_offered(name)))


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response.output_tensors(), name)


def _named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return {each["name"]: each for each in model_config.get("input", ())}.get(name)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return {each["name"]: each for each in model_config.get("output", ())}.get(name)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    if triton_type_string == "TYPE_BF16":
        return dtype_named("bfloat16").type
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return {number: np.dtype(each).type for number, each in enumerate(TRITON_STRING_TO_NUMPY.values(), 1)}.get(
        data_type
    )


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return b"".join(_STRING_LENGTH.pack(len(each)) + each for each in as_bytes(input_tensor))


def deserialize_bytes_tensor(encoded_tensor: Any) -> Array:
    encoded, strings, end = bytes(encoded_tensor), [], 0
    while end < len(encoded):
        start = end + _STRING_LENGTH.size
        end = start + _STRING_LENGTH.unpack_from(encoded, end)[0]
        strings.append(encoded[start:end])
    return np.array(strings, object)


def get_model_dir() -> str:
    return link.current.model_dir


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    question = messages.IsReady(next(link.current.call_numbers), serving.get(), str(model_name), str(model_version))
    return link.current.ask(question).result().failure is None


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    """Only an admin changes what is served, so this succeeds only where there is nothing to do."""
    if config or files or not is_model_ready(model_name):
        raise inference.not_offered(f"{model_name!r} is not served as asked, and load_model")


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    raise inference.not_offered("unload_model")


class Logger:
    """Writes to the server's log."""

    class LogLevel(enum.IntEnum):
        """Triton's levels, with the numbers of Python's."""

        VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: object, level: int = logging.INFO) -> None:
        try:
            if level > logging.DEBUG:
                link.current.send(messages.Log(int(level), str(message)))
        except RuntimeError:  # in a forked child
            print(message)

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, logging.DEBUG)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, logging.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, logging.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, logging.ERROR)


class Metric:
    """A number that the model can change and read back. It is not part of the server's metrics."""

    def __init__(self, labels: dict[str, str] | None = None, buckets: Sequence[float] | None = None) -> None:
        self._value = 0.0

    def increment(self, value: float) -> None:
        self._value += value

    observe = increment

    def set(self, value: float) -> None:
        self._value = float(value)

    def value(self) -> float:
        return self._value


class MetricFamily:
    """Makes `Metric`s."""

    COUNTER, GAUGE, HISTOGRAM = range(3)
    Metric = Metric

    def __init__(self, name: str, description: str, kind: int) -> None:
        Logger.log_warn(f"its metric {name!r} is not exported")
