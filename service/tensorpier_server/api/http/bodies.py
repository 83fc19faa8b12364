"""The JSON bodies of the routes that carry tensors. They decode requests, encode replies and fill the OpenAPI page."""

import codecs
import secrets
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from tensorpier.protocol.errors import Cause
from tensorpier_server.api.http import json_text
from tensorpier_server.api.http.json_text import JSON_STRING as JSON_STRING

_Body = TypeVar("_Body")
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Data = Annotated[
    Raw, Meta(description='Flat or nested. Floats that are not finite are "NaN", "Infinity", "-Infinity".')
]
_Figures = Annotated[
    dict[str, float],
    Meta(description="`queue_time_us` and `device_time_us` of a run, and `lease_seconds` of resident outputs."),
]

_SMALL_BYTES = 1024 * 1024
_LARGEST_CONTROL_BYTES = 4 * 1024 * 1024  # these are parsed on the event loop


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
    inputs: list[Input]
    parameters: Parameters | None = None


class PutRequest(Struct):
    inputs: list[Input]
    parameters: Parameters | None = None


class CreateRequest(Struct, forbid_unknown_fields=True):
    """`constants` are tensors as in any other request, each named as `computation` refers to it."""

    computation: Annotated[Raw, Meta(description="See the schema Computation.")]
    inputs: list[Input] = msgspec.field(default_factory=list, name="constants")


class ReadRequest(Struct):
    parameters: Parameters | None = None


class RenewRequest(Struct):
    ids: list[str]


class LocalRequest(Struct):
    host: str


class UploadFile(Struct):
    path: str
    size: _Count


class UploadRequest(Struct):
    name: str
    files: list[UploadFile]


class OpShapesRequest(OpParams):
    shapes: list[list[int]]


class OpDtypesRequest(OpParams):
    datatypes: list[str]


class BinarySize(Struct):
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
    model_name: str
    model_version: str
    id: str | int | None = None
    outputs: list[Output]
    parameters: _Figures = {}


class TensorsResponse(Struct):
    outputs: list[Output]
    parameters: _Figures = {}


class IndexRequest(Struct):
    ready: bool = False


class LoadRequest(Struct):
    parameters: dict[str, Raw] | None = None


class RegisterRequest(Struct):
    """`key` names a POSIX shared-memory object on the server's host."""

    key: str
    byte_size: _Count
    offset: _Count = 0


_WITH_TENSORS = (InferRequest, RunOpRequest, PutRequest, CreateRequest)


def parse(text: bytes, kind: type[_Body], has_floats: bool = True) -> _Body:
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        if len(text) > _SMALL_BYTES:
            if kind in _WITH_TENSORS:
                return _parse_around(json_text.data_arrays(text), text, kind)
            if len(text) > _LARGEST_CONTROL_BYTES and kind is not LoadRequest:
                raise Cause.TOO_LARGE.error(
                    f"the JSON is {len(text)} bytes; here the limit is {_LARGEST_CONTROL_BYTES}"
                )
            json_text.require_few_values(text)
        return msgspec.json.decode(json_text.quote_non_finite(text) if has_floats else text, type=kind, strict=False)
    except msgspec.ValidationError as failure:
        raise Cause.BAD_REQUEST.error(f"the request is malformed: {str(failure)[:300]}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as failure:
        raise Cause.BAD_REQUEST.error(f"the request is not valid JSON: {failure}") from None
    except RecursionError:
        raise Cause.BAD_REQUEST.error("the request's JSON is nested too deeply") from None


def _parse_around(arrays: list[json_text.DataArray], text: bytes, kind: type[_Body]) -> _Body:
    """The decoder sees a mark in place of each array, which its input then gets back."""
    prefix = secrets.token_hex(8).encode()
    marked = {b'"%b%d"' % (prefix, array.start): array for array in arrays}
    outline = json_text.without(text, marked.items())
    json_text.require_few_values(outline)
    body = msgspec.json.decode(json_text.quote_non_finite(outline), type=kind, strict=False)
    of_inputs = []
    for tensor in getattr(body, "inputs", ()):
        if (array := marked.get(bytes(tensor.data))) is not None:
            tensor.data = Raw(array.text)
            of_inputs.append(array)
    # Params and computations may have a key `data` too.
    return body if len(of_inputs) == len(arrays) else _parse_around(of_inputs, text, kind)
