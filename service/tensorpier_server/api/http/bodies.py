"""The JSON bodies of the routes that carry tensors. They decode requests, encode replies and fill the OpenAPI page."""

import codecs
import io
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.rules import MAX_TENSORS

_Body = TypeVar("_Body")
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Data = Annotated[
    Raw, Meta(description='Flat or nested. Floats that are not finite are "NaN", "Infinity", "-Infinity".')
]
_Figures = Annotated[
    dict[str, float],
    Meta(description="`queue_time_us` and `device_time_us` of a run, and `lease_seconds` of resident outputs."),
]

_MAX_VALUES = 1 << 19  # outside tensors' data, where each becomes a Python object
_LARGEST_CONTROL_BYTES = 4 * 1024 * 1024  # these are parsed on the event loop

JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# Strings with no NaN or Infinity between them, then text without strings. Both are short, as a match holds the GIL.
_STRINGS_THEN_REST = re.compile(
    rb'((?:[^"NI]{0,256}+%b){0,4096}+)([^"]{0,65536}+[^",]*+)' % JSON_STRING.pattern, re.DOTALL
)


class InputParameters(Struct):
    """A model's input can lie in a registered shared-memory region, `shared_memory_offset` bytes from its start."""

    binary_data_size: _Count | None = None
    shared_memory_region: str | None = None
    shared_memory_byte_size: int | None = None
    shared_memory_offset: int | None = None


class Input(Struct):
    """Give `datatype`, `shape`, and `data` or `parameters.binary_data_size` with the bytes after the JSON.

    Or give only `resident`, the id of a resident tensor. An op's inputs need no name.
    """

    datatype: str | None = None
    shape: list[int] | None = None
    resident: str | None = None
    name: str = ""
    data: _Data = msgspec.field(default_factory=Raw)
    parameters: InputParameters | None = None


class OutputParameters(Struct):
    """`classification` asks for so many of the largest values, as strings `value:index[:label]`.

    An output that names a shared-memory region is written there, and has no data in the reply.
    """

    binary_data: bool | None = None
    classification: int | None = None
    shared_memory_region: str | None = None
    shared_memory_byte_size: int | None = None
    shared_memory_offset: int | None = None


class RequestedOutput(Struct):
    """An output that a request asks for."""

    name: str
    parameters: OutputParameters | None = None


class Parameters(Struct):
    """`timeout` is in microseconds. `priority` orders a client's own requests: 1 is the most urgent.

    `keep`, true or a residency, leaves the outputs on the server.
    """

    keep: bool | str | None = None
    timeout: _Count | None = None
    priority: int | None = None
    binary_data_output: bool = False
    sequence_id: int | str | None = None
    sequence_start: bool = False
    sequence_end: bool = False


class InferRequest(Struct):
    """Without `outputs`, all of them come back."""

    inputs: list[Input]
    id: str | int | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: Parameters | None = None


class OpParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """`params` is an object of params by name. Beside `param_struct`, the op's C struct, it holds only the extras."""

    params: Raw = msgspec.field(default_factory=Raw)
    param_struct: bytes | None = None


class RunOpRequest(OpParams):
    """A call of one op, whose inputs go by position."""

    inputs: list[Input]
    parameters: Parameters | None = None


class PutRequest(Struct):
    """Tensors to keep on the server."""

    inputs: list[Input]
    parameters: Parameters | None = None


class CreateRequest(Struct, forbid_unknown_fields=True):
    """`constants` are tensors as in any other request, each named as `computation` refers to it."""

    computation: Annotated[Raw, Meta(description="See the schema Computation.")]
    inputs: list[Input] = msgspec.field(default_factory=list, name="constants")


class ReadRequest(Struct):
    """How to return a resident tensor."""

    parameters: Parameters | None = None


class RenewRequest(Struct):
    """Resident tensors and computations whose leases are to start again."""

    ids: list[str]


class LocalRequest(Struct):
    """Asks for a ticket to the local socket. `host` identifies the caller's kernel and network namespace."""

    host: str


class UploadFile(Struct):
    """One file of an upload, by its path within the model's folder."""

    path: str
    size: _Count


class UploadRequest(Struct):
    """The name and files of a model that is about to be uploaded."""

    name: str
    files: list[UploadFile]


class OpShapesRequest(OpParams):
    """Asks for an op's output shapes, given those of its inputs."""

    shapes: list[list[int]]


class OpDtypesRequest(OpParams):
    """Asks for an op's output datatypes, given those of its inputs."""

    datatypes: list[str]


class BinarySize(Struct):
    """How many of the bytes after the JSON are this output's."""

    binary_data_size: int


class Output(Struct, omit_defaults=True):
    """Holds flat `data`, or `parameters.binary_data_size` when its bytes follow the JSON, or its `resident` id."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Raw | None = None
    parameters: BinarySize | None = None
    resident: str | None = None


class InferResponse(Struct, kw_only=True, omit_defaults=True):
    """The outputs of a model or a computation."""

    model_name: str
    model_version: str
    id: str | int | None = None
    outputs: list[Output]
    parameters: _Figures = {}


class TensorsResponse(Struct):
    """The outputs of an op, a put or a read."""

    outputs: list[Output]
    parameters: _Figures = {}


class IndexRequest(Struct):
    """With `ready`, the index lists only the models that are ready."""

    ready: bool = False


class LoadRequest(Struct):
    """`parameters` may hold a `config`, and files in base64 as `file:PATH`."""

    parameters: dict[str, Raw] | None = None


class RegisterRequest(Struct):
    """`key` names a POSIX shared-memory object on the server's host."""

    key: str
    byte_size: _Count
    offset: _Count = 0


class _OnlyData(Struct):
    data: Raw = msgspec.field(default_factory=Raw)


# An array-like struct skips the elements beyond its fields, where a list would allocate each of them.
_FirstTensors: Any = msgspec.defstruct(
    "_FirstTensors", [(f"at_{index}", _OnlyData | None, None) for index in range(MAX_TENSORS)], array_like=True
)


class _TensorData(Struct):
    """Finds the `data` of a request's tensors, in memory that does not grow with the request."""

    inputs: _FirstTensors | None = None
    constants: _FirstTensors | None = None


_TENSORS_FIELD: dict[type, str] = {
    InferRequest: "inputs",
    RunOpRequest: "inputs",
    PutRequest: "inputs",
    CreateRequest: "constants",
}


def parse(text: bytes, kind: type[_Body], has_floats: bool = True) -> _Body:
    """Decode a request's JSON as `kind`. Tensors' `data` is only checked, and stays text."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if len(text) > _LARGEST_CONTROL_BYTES and kind not in _TENSORS_FIELD and kind is not LoadRequest:
        raise Cause.TOO_LARGE.error(f"the JSON is {len(text)} bytes; here the limit is {_LARGEST_CONTROL_BYTES}")
    try:
        if has_floats:
            text = _quote_non_finite(text)
        if len(text) > _MAX_VALUES:
            _require_few_values(text, _TENSORS_FIELD.get(kind))
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.ValidationError as failure:
        raise Cause.BAD_REQUEST.error(f"the request is malformed: {str(failure)[:300]}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as failure:
        raise Cause.BAD_REQUEST.error(f"the request is not valid JSON: {failure}") from None
    except RecursionError:
        raise Cause.BAD_REQUEST.error("the request's JSON is nested too deeply") from None


def _require_few_values(text: bytes, tensors_field: str | None) -> None:
    """Three bytes of JSON can decode to a hundred. Values are counted by their commas."""
    count = text.count(b",")
    if count >= _MAX_VALUES and tensors_field is not None:
        tensors = getattr(msgspec.json.decode(text, type=_TensorData), tensors_field)
        for tensor in filter(None, msgspec.structs.astuple(tensors) if tensors else ()):
            count -= bytes(tensor.data).count(b",")
    if count >= _MAX_VALUES:
        raise Cause.TOO_LARGE.error(f"the request's JSON has over {_MAX_VALUES} values outside its tensors' data")


def _quote_non_finite(text: bytes) -> bytes:
    """Put quotes around the bare NaN and Infinity that tritonclient writes, which JSON lacks."""
    # A search for one letter is many times faster than one for a word.
    if not ((b"N" in text and b"NaN" in text) or (b"I" in text and b"Infinity" in text)):
        return text
    quoted = io.BytesIO()
    for match in _STRINGS_THEN_REST.finditer(text):
        quoted.write(match[1])
        quoted.write(match[2].replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"').replace(b'-"Inf', b'"-Inf'))
    return quoted.getvalue()
