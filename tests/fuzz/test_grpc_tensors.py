"""Any message that protobuf lets through is refused with a reason, or gives the tensors that it holds."""

import asyncio
from contextlib import suppress
from functools import partial
from random import Random

import pytest
from google.protobuf.message import DecodeError

from tensorpier import ElementType, OdlaError
from tensorpier.protocol import accelerator_pb, inference_pb
from tensorpier_server.api.grpc import message_fields, tensor_codec, typed_contents
from tensorpier_server.api.grpc.message_fields import as_field, parse_request, payload
from tensorpier_server.api.grpc.tensor_codec import decode_open
from tensorpier_server.api.staging import on_heap
from tensorpier_server.tenants.request_context import RequestContext
from tensorpier_server.tenants.tenant import NOBODY
from tests.fuzz import readings
from tests.fuzz.mutations import fuzz, mutate_bytes, mutate_value
from tests.fuzz.readings import DATATYPES, OPEN_TYPES, as_raw, pooled, some_tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*Expected an int, got a boolean")

FIELDS = {
    "bool_contents": ["BOOL"],
    "int_contents": ["INT8", "INT16", "INT32"],
    "int64_contents": ["INT64"],
    "uint_contents": ["UINT8", "UINT16", "UINT32"],
    "uint64_contents": ["UINT64"],
    "fp32_contents": ["FP32"],
    "fp64_contents": ["FP64"],
    "bytes_contents": ["BYTES"],
}
LIMIT = 2**20
WORDS = [*FIELDS, *DATATYPES, "contents", "resident", "size", b"", b"\2"]


@pytest.fixture
def finish():
    with asyncio.Runner() as runner:
        yield runner.get_loop().run_until_complete


@pytest.fixture
def scanned(monkeypatch):
    """The smallest messages are treated as large ones."""
    monkeypatch.setattr(message_fields, "SMALL_MESSAGE_BYTES", 0)


def spoiled(valid, random):
    """A message's bytes. Protobuf refuses most changes by itself, so this tries until one gets through."""
    kind, fields = valid(random)
    serialized = kind(**fields).SerializeToString()
    while True:
        with suppress(DecodeError, TypeError, ValueError, OverflowError, AttributeError):
            if random.random() < 0.6:
                return kind(**mutate_value(random, fields, WORDS)).SerializeToString()
            return kind.FromString(mutate_bytes(random, serialized)).SerializeToString()


def some_tensors(random, elements):
    for name in "abc"[: random.randint(1, 3)]:
        element = random.choice(elements)
        array = some_tensor(random, element)
        yield {"name": name, "datatype": element.name, "shape": list(array.shape)}, array


@pooled
def raw_request(random):
    declared, arrays = zip(*some_tensors(random, OPEN_TYPES), strict=True)
    fields = {"inputs": list(declared), "raw_input_contents": list(map(as_raw, arrays))}
    return inference_pb.ModelInferRequest, fields


@pooled
def typed_request(random):
    field_of = {datatype: field for field, datatypes in FIELDS.items() for datatype in datatypes}
    inputs = [
        declared | {"contents": {field_of[declared["datatype"]]: array.ravel().tolist()}}
        for declared, array in some_tensors(random, [ElementType[datatype] for datatype in field_of])
    ]
    return inference_pb.ModelInferRequest, {"inputs": inputs}


@pooled
def own_request(random):
    inputs = [declared | {"data": as_raw(array)} for declared, array in some_tensors(random, list(ElementType))]
    return accelerator_pb.InferRequest, {"inputs": inputs}


@pytest.mark.parametrize("valid", [raw_request, typed_request], ids=["raw", "typed"])
def test_the_open_protocols_tensors(finish, valid):
    def check(message):
        request = inference_pb.ModelInferRequest.FromString(message)
        inputs = finish(tensor_codec.decode_open(request, RequestContext(NOBODY, 0), on_heap, LIMIT))
        assert len(request.raw_input_contents) in (0, len(inputs))
        for position, ((name, array), tensor) in enumerate(zip(inputs, request.inputs, strict=True)):
            assert name == tensor.name
            readings.assert_declared(array, tensor.datatype, tensor.shape)
            filled = tensor.contents.ListFields()
            if request.raw_input_contents:
                assert not filled
                readings.assert_holds_raw(array, request.raw_input_contents[position])
            else:
                assert all(ElementType.of(array.dtype).name in FIELDS[field.name] for field, _ in filled)
                readings.assert_holds_values(array, [value for _, values in filled for value in values])

    fuzz(partial(spoiled, valid), check, inputs=2500)


def test_our_own_services_tensors(finish):
    def check(message):
        given = accelerator_pb.InferRequest.FromString(message).inputs
        for (name, held), tensor in zip(
            finish(tensor_codec.decode(given, RequestContext(NOBODY, 0), on_heap, LIMIT)), given, strict=True
        ):
            assert name == tensor.name
            if tensor.resident:
                assert (held, tensor.data) == (tensor.resident, b"")
            else:
                readings.assert_declared(held, tensor.datatype, tensor.shape)
                readings.assert_holds_raw(held, tensor.data)

    fuzz(partial(spoiled, own_request), check, inputs=2500)


@pytest.mark.parametrize(
    ("valid", "kind"), [(raw_request, inference_pb.ModelInferRequest), (own_request, accelerator_pb.InferRequest)]
)
def test_a_message_reads_the_same_with_its_payloads_cut_out(finish, scanned, valid, kind):
    def check(message):
        try:
            request = finish(parse_request(kind, message, context := RequestContext(NOBODY, 0)))
        except OdlaError:
            with pytest.raises(DecodeError):
                kind.FromString(message)
            raise
        payloads = context.payloads
        if kind is accelerator_pb.InferRequest:
            for tensor in request.inputs:
                tensor.data = bytes(payload(tensor.data, payloads))
        else:
            request.raw_input_contents[:] = [bytes(payload(each, payloads)) for each in request.raw_input_contents]
            for tensor in request.inputs:
                if indexes := tensor.contents.bytes_contents[:]:
                    try:
                        tensor.contents.ParseFromString(b"".join(payload(index, payloads) for index in indexes))
                    except DecodeError:
                        with pytest.raises(DecodeError):
                            kind.FromString(message)
                        return
        assert request == kind.FromString(message)

    def damaged(random):
        message = spoiled(valid, random)
        return random.choice([message, message * 2, message[: random.randint(0, len(message))] + random.randbytes(2)])

    fuzz(damaged, check, inputs=1000)


def any_encoding(random, name, values):
    """Typed contents as fields, with each run of values packed or not, and now and then a field that is unknown."""
    fields, kind = [], inference_pb.InferTensorContents
    wire_type = {"fp32_contents": 5, "fp64_contents": 1}.get(name, 0)
    while values:
        run, values = values[: (count := random.randint(1, 30))], values[count:]
        if name == "bytes_contents" or random.random() < 0.5:
            fields.append(kind(**{name: run}).SerializeToString())
        else:
            tag = bytes([kind.DESCRIPTOR.fields_by_name[name].number << 3 | wire_type])
            fields += [tag + kind(**{name: [value]}).SerializeToString()[2:] for value in run]
        if random.random() < 0.2:
            fields.append(b"".join(as_field(15, [random.randbytes(random.randint(0, 40))])))
    return fields


@pytest.mark.parametrize("name", FIELDS)
def test_typed_contents_read_the_same_in_pieces(finish, scanned, monkeypatch, name):
    for constant in ("_PIECE_BYTES", "_FLOAT_PIECE_BYTES"):
        monkeypatch.setattr(typed_contents, constant, 16)
    random, kind = Random(name), inference_pb.ModelInferRequest

    async def outcome(parsing, context):
        try:
            return [(x.dtype, x.shape, as_raw(x)) for _, x in await decode_open(await parsing, context, on_heap, LIMIT)]
        except OdlaError:
            return None

    async def whole(message):
        return message_fields.parse(kind, message)

    decoded = 0
    for _ in range(120):
        element = ElementType[random.choice(FIELDS[name])]
        values = [value for _ in range(6) for value in some_tensor(random, element).ravel().tolist()]
        values += [bytes(200)] * (name == "bytes_contents")
        fields = any_encoding(random, name, values)
        halves = [b"".join(fields[: (middle := len(fields) // 2)]), b"".join(fields[middle:])]
        if is_damaged := random.random() < 0.4 and halves[1]:
            halves[1] = mutate_bytes(random, halves[1])
        tensor = kind.InferInputTensor(datatype=element.name, shape=[len(values)]).SerializeToString()
        message = b"".join(as_field(5, [tensor, *as_field(5, halves[:1]), *as_field(5, halves[1:])]))
        due = finish(outcome(whole(message), RequestContext(NOBODY, 0)))
        assert finish(outcome(parse_request(kind, message, context := RequestContext(NOBODY, 0)), context)) == due
        assert due or is_damaged
        decoded += bool(due)
    assert decoded < 120


def test_raw_contents_that_belong_to_no_input_are_refused(finish):
    with pytest.raises(OdlaError, match=r"0 inputs .* came with 1 raw_input_contents"):
        finish(
            tensor_codec.decode_open(
                inference_pb.ModelInferRequest(raw_input_contents=[b""]), RequestContext(NOBODY, 0), on_heap, LIMIT
            )
        )
