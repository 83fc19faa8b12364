"""Whatever an HTTP body holds, it is refused with a reason or read as the standard library's JSON parser reads it."""

import json
from types import SimpleNamespace

import pytest

from tensorpier import ElementType
from tensorpier_server.api.http import bodies, tensor_codec
from tensorpier_server.api.http.exchange import Head
from tests.fuzz import readings
from tests.fuzz.mutations import EDGE_TEXTS, fuzz, mutate_bytes, mutate_text, mutate_value
from tests.fuzz.readings import DATATYPES, OPEN_TYPES, as_json, as_raw, pooled, read_json, some_tensor
from tests.support.http_codec import decode_body, decode_tensor, encode_tensor, in_pieces_of

NUMBERS_IN_QUOTES = ["1", "-0", "1.0", "1e999", "1e-999", "inf", "-Infinity", "nan", "null", "[1", "1]", "1,", "[]"]
SEPARATORS = [(",", ":"), (", ", ": "), ("\r\n,\t", " : ")]
KEYS = ["name", "datatype", "shape", "data", "parameters", "resident", "binary_data_size", "shared_memory_region"]
PARAMETERS = {"timeout": 1000, "priority": 1, "binary_data_output": True, "keep": "persistent", "sequence_id": 0}
OUTPUTS = [{"name": "y", "parameters": {"binary_data": False, "classification": 2}}]
BESIDE_TENSORS = {
    bodies.InferRequest: {"id": "7", "outputs": OUTPUTS, "parameters": PARAMETERS},
    bodies.RunOpRequest: {"params": {"k": 2}, "param_struct": "AQAAAA=="},
    bodies.PutRequest: {},
    bodies.CreateRequest: {"computation": {"steps": [], "outputs": {}}},
}


def spoiled_json(random, value, words):
    way = random.random()
    if way < 0.6:
        return json.dumps(mutate_value(random, value, words), separators=random.choice(SEPARATORS)).encode()
    if way < 0.9:
        return mutate_text(random, json.dumps(value), words).encode(errors="surrogatepass")
    return mutate_bytes(random, json.dumps(value).encode())


@pooled
def valid_tensor(random):
    element = random.choice(OPEN_TYPES)
    array = some_tensor(random, element)
    return element, list(array.shape), as_json(random, array)


def json_tensor(random):
    element, shape, data = valid_tensor(random)
    if random.random() < 0.2:
        return element, [1] * random.randrange(2) + random.sample(shape, len(shape)), json.dumps(data).encode()
    return element, shape, spoiled_json(random, data, NUMBERS_IN_QUOTES)


def check_json_tensor(given):
    element, shape, text = given
    array = decode_tensor("x", element, shape, text)
    readings.assert_declared(array, element.name, shape)
    readings.assert_holds_json(array, read_json(text))
    readings.assert_holds_json(array, read_json(encode_tensor(array)))


@pytest.fixture(params=[40, 4096])
def pieces(request):
    with in_pieces_of(request.param):
        yield


def test_json_tensors(pieces):
    fuzz(json_tensor, check_json_tensor, inputs=2000)


@pooled
def valid_body(random, binary_share):
    tensors, blobs = [], b""
    for name in "abc"[: random.randint(1, 3)]:
        binary = random.random() < binary_share
        element = random.choice([*ElementType, *[ElementType.BYTES] * 5] if binary else OPEN_TYPES)
        array = some_tensor(random, element)
        tensor = {"name": name, "datatype": element.name, "shape": list(array.shape)}
        if binary:
            tensor["parameters"] = {"binary_data_size": len(as_raw(array))}
            blobs += as_raw(array)
        else:
            tensor["data"] = as_json(random, array)
        tensors.append(tensor if binary or random.random() < 0.9 else {"name": name, "resident": "an id"})
    kind = random.choice(list(BESIDE_TENSORS))
    return kind, {tensors_key(kind): tensors} | BESIDE_TENSORS[kind], blobs


def tensors_key(kind):
    return "constants" if kind is bodies.CreateRequest else "inputs"


def json_body(random):
    kind, document, _ = valid_body(random, 0)
    return kind, None, spoiled_json(random, document, random.choice([KEYS, DATATYPES, NUMBERS_IN_QUOTES]))


def binary_body(random):
    kind, document, blobs = valid_body(random, 0.8)
    head, way = json.dumps(document).encode(), random.random()
    if way < 0.5:
        head = spoiled_json(random, document, random.choice([KEYS, DATATYPES]))
    elif way < 0.85:
        blobs = mutate_bytes(random, blobs)
    else:
        length = random.choice([len(head) + random.randint(-4, 4), 0, 2**64, *EDGE_TEXTS])
        return kind, str(length).encode(errors="surrogatepass"), head + blobs
    return kind, b"%d" % len(head), head + blobs


def check_body(given):
    kind, stated, body = given
    head = Head(headers={} if stated is None else {tensor_codec.JSON_LENGTH: stated})
    request = SimpleNamespace(head=head, body=body, staged=None)
    _, inputs = decode_body(*tensor_codec.split(request), kind, False)
    position = len(body) if stated is None else int(stated)
    listed = read_json(body[:position]).get(tensors_key(kind), [])
    inline = [tensor for tensor in listed if parameter(tensor, "shared_memory_region") is None]
    for (name, held), tensor in zip(inputs, inline, strict=True):
        assert name == tensor.get("name", "")
        if isinstance(held, str):
            assert held == tensor["resident"]
            continue
        readings.assert_declared(held, tensor["datatype"], tensor["shape"])
        if (size := parameter(tensor, "binary_data_size")) in (None, "null"):
            readings.assert_holds_json(held, tensor["data"])
        else:
            start, position = position, position + int(readings.unquoted(size))
            readings.assert_holds_raw(held, body[start:position])
    assert position == len(body)


def parameter(tensor, name):
    parameters = tensor.get("parameters")
    return parameters.get(name) if isinstance(parameters, dict) else None


def test_json_bodies(pieces):
    fuzz(json_body, check_body, inputs=2000)


def test_binary_bodies():
    fuzz(binary_body, check_body, inputs=2000)
