"""The OpenAPI document is true: each operation in it is called, and answers as it says."""

import os
import re

import jsonschema
import pytest

from tensorpier_server.api.http import tensor_routes
from tests.support import onnx_models
from tests.support.shared_objects import SharedObject

TENSOR = {"datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
MODEL = onnx_models.scale(2).SerializeToString()
BODIES = {
    "infer": {"id": "1", "inputs": [{"name": "x", **TENSOR}], "outputs": [{"name": "y"}]},
    "stream": {"inputs": [{"name": "x", **TENSOR}]},
    "generate": {"x": [1, 2]},
    "generate_stream": {"x": [1, 2]},
    "run": {"inputs": [{"name": "x", **TENSOR}], "params": {"k": 1}},
    "computations": {
        "computation": {"arguments": [{"name": "x", "datatype": "FP32"}], "steps": [], "outputs": {"y": "x"}}
    },
    "shapes": {"shapes": [[2, 6]], "params": {"k": 1}},
    "dtypes": {"datatypes": ["FP32"]},
    "index": {"ready": False},
    "load": {},
    "local": {"host": "another"},
    "tensors": {"inputs": [TENSOR], "parameters": {"keep": "first_victim"}},
    "read": {},
    "register": {"key": f"/described-{os.getpid()}", "byte_size": 8},
    "renew": {"ids": ["unknown"]},
    "uploads": {"name": "described", "files": [{"path": "model.onnx", "size": len(MODEL)}]},
}
GOOD = {"name": "scale", "version": "2", "op": "topk", "position": 0, "offset": 0, "region": "described"}


def new_ids(server):
    tensor = server.http("POST", "/v1/tensors", BODIES["tensors"]).json()["outputs"][0]["resident"]
    upload = server.http("POST", "/v1/uploads", BODIES["uploads"]).json()["id"]
    server.http("PUT", f"/v1/uploads/{upload}/files/0/0", MODEL)
    computation = server.http("POST", "/v1/computations", BODIES["computations"]).json()["id"]
    return {"computation": computation, "tensor": tensor, "upload": upload}


@pytest.fixture
def described_object():
    with SharedObject(8, BODIES["register"]["key"]):
        yield


def test_every_operation_answers_as_described(server, described_object):
    document = server.http("GET", "/openapi.json").json()

    def validate(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": document["components"]})

    # In an order that leaves the shared server as it was.
    turns = {"unload": -3, "load": -2, "register": -1, "unregister": 1}
    paths = sorted(document["paths"].items(), key=lambda item: turns.get(item[0].rpartition("/")[2], 0))
    for path, operations in paths:
        ((method, operation),) = operations.items()
        if operation["tags"] == ["OpenAI"] and method == "post":  # these need the models of test_openai.py
            continue
        names = re.findall(r"{(\w+)}", path)
        assert [parameter["name"] for parameter in operation["parameters"] if parameter["in"] == "path"] == names
        body = BODIES.get(path.rpartition("/")[2])
        if body is not None:
            validate(body, operation["requestBody"])
        body = MODEL if method == "put" else body
        assert (body is not None) == ("requestBody" in operation), path
        ids = new_ids(server) if {"computation", "tensor", "upload"} & set(names) else {}
        reply = server.http(method.upper(), path.format(**GOOD, **ids), body)
        assert (reply.code, reply.headers["odla-status"]) == (200, "ODLA_SUCCESS"), path
        assert reply.headers.get_content_type() in operation["responses"]["200"]["content"], path
        if reply.headers.get_content_type() == "application/json":
            validate(reply.json(), operation["responses"]["200"])
        if names and not path.endswith("register"):  # any name will do for those
            reply = server.http(method.upper(), path.format(**dict.fromkeys(names, "999")), body)
            assert reply.code == 404, path
            validate(reply.json(), operation["responses"]["default"])
    assert sum(bool(tensor_routes.ROUTE.fullmatch(path)) for path, _ in paths) == 15
    assert server.http("POST", "/v2/repository/models/described/unload").code == 200
    assert "422" not in str(document)


def test_another_method_is_told_which_one_is_allowed(server):
    for path, (method,) in server.http("GET", "/openapi.json").json()["paths"].items():
        reply = server.http("PATCH", re.sub("[{}]", "", path))
        assert (reply.code, reply.headers["allow"]) == (405, method.upper()), path
