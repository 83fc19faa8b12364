"""The JSON bodies of the routes that carry tensors. They decode requests, encode replies and fill the OpenAPI page."""

import codecs
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.parameters import ParameterValue, is_reserved
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api import extras, rules
from tensorpier_server.api.http import json_text
from tensorpier_server.registry.upload_files import require_few
from tensorpier_server.tenants.turns import next_turn

_Body = TypeVar("_Body")
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Data = Annotated[
    Raw, Meta(description='Flat or nested. Floats that are not finite are "NaN", "Infinity", "-Infinity".')
]
_Figures = Annotated[
    dict[str, float],
    Meta(description="A run's `queue_time_us`, `device_time_us` and `stackable`; kept outputs' `lease_seconds`."),
]

PARSED_AT_ONCE_BYTES = 64 * 1024
_SHORT_BULK_BYTES = 256
FILE = "file:"  # the start of a load's parameter that holds a file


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

    `keep`, true or a residency, leaves the outputs on the server. `stacked` says how many requests are joined along
    the inputs' rows, up to an earlier response's `stackable`. Other names go to a Python model.
    """

    keep: bool | str | None = None
    timeout: _Count | None = None
    priority: int | None = None
    stacked: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    binary_data_output: bool = False
    sequence_id: int | str | None = None
    sequence_start: bool = False
    sequence_end: bool = False


class CustomParameters(Parameters):
    """`Parameters` among which some are for the model."""

    custom: dict[str, ParameterValue] = {}


class _AllParameters(Struct):
    parameters: dict[str, Raw] | None = None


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


class GenerateRequest(Struct):
    """Any other field is the model's input of that name, as a value or a list, or else a parameter."""

    id: str | int | None = None
    parameters: dict[str, Any] | None = None


class GenerateResponse(Struct, kw_only=True):
    """Each output is a field too: its value if it has one, or else a flat list."""

    id: str | int | None = None
    model_name: str
    model_version: str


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


_TENSORS_KEY: dict[type, str] = {
    InferRequest: "inputs",
    RunOpRequest: "inputs",
    PutRequest: "inputs",
    CreateRequest: "constants",
}


async def parse(text: Buffer, kind: type[_Body]) -> _Body:
    """Decode a request's JSON as `kind`. Tensors' `data` and a load's files stay text, which may be unchecked."""
    if len(text) <= PARSED_AT_ONCE_BYTES:
        return _decode_body(json_text.as_strict_json(bytes(text)), kind)
    outline = json_text.Outline(partial(_is_bulk, kind), partial(_is_ignored, kind), _is_raw)
    await outline.read(memoryview(text))
    body: Any = _decode_body(outline.text, kind)
    unused = dict(enumerate(outline.bulk))

    def restored(index: Raw) -> Raw:
        text = unused.pop(int(bytes(index)))
        if len(text) <= _SHORT_BULK_BYTES:  # it may be null
            return decode(json_text.as_strict_json(bytes(text)), Raw)
        return Raw(text)

    if kind in _TENSORS_KEY:
        rules.limit_tensors(body.inputs)
        for tensor in body.inputs:
            tensor.data = restored(tensor.data) if len(tensor.data) else tensor.data
    elif kind is LoadRequest and body.parameters:
        require_few(body.parameters)
        body.parameters |= {key: restored(index) for key, index in body.parameters.items() if key.startswith(FILE)}
    json_text.require_short(sum(map(len, unused.values())))
    for overridden in unused.values():  # by a repeated key, so nothing else checks that it is JSON
        strict = bytearray()
        for _, piece, mask in json_text.pieces(overridden):
            strict += json_text.edited(piece, mask, json_text.quote_non_finite)
            await next_turn()
        decode(strict, Raw)
    return cast(_Body, body)


async def parse_optional(text: bytes, kind: type[_Body]) -> _Body:
    """As `parse`, for a body that may be left out."""
    return await parse(text if len(text) > PARSED_AT_ONCE_BYTES else text.strip() or b"{}", kind)


async def parse_fields(
    text: bytes, is_tensor: Callable[[json_text.Path], bool]
) -> tuple[dict[str, memoryview], dict[str, Raw]]:
    """The JSON of the fields of an object, and of the object in its `parameters`: first tensors, and then the rest."""
    outline = None
    if len(text) > PARSED_AT_ONCE_BYTES:
        await (outline := json_text.Outline(is_tensor, lambda _: False, lambda _: False)).read(memoryview(text))
    outer = decode(json_text.as_strict_json(text) if outline is None else outline.text, dict[str, Raw])
    inner = b"null" if is_tensor(["parameters"]) else bytes(outer.pop("parameters", b"null"))
    if inner != b"null" and not inner.startswith(b"{"):
        raise Cause.BAD_REQUEST.error("the request is malformed: `parameters` must be an object")
    tensors, others = {}, {}
    for prefix, fields in (["parameters"], {} if inner == b"null" else decode(inner, dict[str, Raw])), ([], outer):
        for name, value in fields.items():
            if is_tensor([*prefix, name]):
                tensors[name] = memoryview(value) if outline is None else outline.bulk[int(bytes(value))]
            else:
                others[name] = value
            rules.limit_tensors(tensors)
            extras.require_few(others)
    return tensors, others


def _decode_body(text: bytes | bytearray, kind: type[_Body]) -> _Body:
    body = decode(text, kind)
    if isinstance(body, InferRequest) and (known := body.parameters) is not None:
        given = decode(text, _AllParameters).parameters or {}
        extras.require_few(given)
        if custom := {name: value for name, value in given.items() if not is_reserved(name)}:
            body.parameters = with_custom(known, custom)
    return body


def with_custom(known: Parameters, texts: Mapping[str, Raw]) -> CustomParameters:
    return CustomParameters(**msgspec.structs.asdict(known), custom=extras.decode_parameters(texts))


def decode(text: bytes | bytearray, kind: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except msgspec.ValidationError as failure:
        raise Cause.BAD_REQUEST.error(f"the request is malformed: {str(failure)[:300]}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as failure:
        raise Cause.BAD_REQUEST.error(f"the request is not valid JSON: {failure}") from None
    except RecursionError:
        raise json_text.too_deep() from None


def _is_bulk(kind: type, path: json_text.Path) -> bool:
    if kind is LoadRequest:
        return len(path) == 2 and path[0] == "parameters" and (path[1] or "").startswith(FILE)
    return path == [_TENSORS_KEY.get(kind, 0), None, "data"]


def _is_raw(path: json_text.Path) -> bool:
    return path[0] == "computation"


def _is_ignored(kind: Any, path: json_text.Path) -> bool:
    """Whether this is an unknown field or parameter."""
    first, second, *_ = *path, None, None
    if first == "parameters" and kind not in (LoadRequest, InferRequest):
        return second not in (None, *Parameters.__struct_fields__)
    return first not in (None, *getattr(kind, "__struct_encode_fields__", [first]))
