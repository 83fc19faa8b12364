"""Calls as HTTP requests. Tensors always travel as binary data after the JSON."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tensorpier._calls import Call, OpCall, read_output
from tensorpier._http.messages import Reply, Request
from tensorpier.protocol import tensors
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerStatus
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape


class HttpDialect:
    def status(self) -> Call[ServerStatus]:
        return _json_call("GET", "/v1/status")

    def models(self) -> Call[list[ModelState]]:
        return _json_call("POST", "/v2/repository/index")

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]:
        return _json_call("GET", f"/v2{_model_path(model, version)}")

    def load(self, model: str) -> Call[None]:
        return Call(Request("POST", f"/v2/repository{_model_path(model)}/load"), lambda _: None)

    def unload(self, model: str) -> Call[None]:
        return Call(Request("POST", f"/v2/repository{_model_path(model)}/unload"), lambda _: None)

    def infer(
        self, model: str, version: str, inputs: Mapping[str, Array], outputs: Sequence[str], priority: int
    ) -> Call[dict[str, Array]]:
        fields = {"outputs": [{"name": name} for name in outputs]}
        return _tensor_call(f"/v1{_model_path(model, version)}/infer", fields, inputs.items(), priority)

    def ops(self) -> Call[list[OpSchema]]:
        return _json_call("GET", "/v1/ops")

    def run_op(self, call: OpCall, inputs: Sequence[Array], priority: int) -> Call[dict[str, Array]]:
        return _tensor_call(_op_path(call, "run"), _op_fields(call), [("", array) for array in inputs], priority)

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]:
        asked = _json_call("POST", _op_path(call, "shapes"), {"shapes": shapes, **_op_fields(call)})
        return asked.then(lambda reply: [tuple(shape) for shape in reply["shapes"]])

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]:
        asked = _json_call("POST", _op_path(call, "dtypes"), {"datatypes": datatypes, **_op_fields(call)})
        return asked.then(lambda reply: reply["datatypes"])


def _model_path(model: str, version: str = "") -> str:
    return f"/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


def _op_path(call: OpCall, action: str) -> str:
    return f"/v1/ops/{quote(call.op, safe='')}/{action}"


def _op_fields(call: OpCall) -> dict[str, Any]:
    struct = None if call.struct is None else base64.b64encode(call.struct).decode()
    return {"params": call.params, "param_struct": struct}


def _json_call(method: str, path: str, body: object = None) -> Call[Any]:
    parts = [] if body is None else [json.dumps(body).encode()]
    return Call(Request(method, path, parts), lambda reply: json.loads(reply.body))


def _tensor_call(
    path: str, fields: Mapping[str, Any], inputs: Iterable[tuple[str, Array]], priority: int
) -> Call[dict[str, Array]]:
    described, blobs = [], []
    for name, array in inputs:
        blobs.append(tensors.to_raw(array))
        datatype, size = ElementType.of(array.dtype).name, {"binary_data_size": len(blobs[-1])}
        described.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": size})
    parameters = {"binary_data_output": True, "priority": priority}
    head = json.dumps({**fields, "inputs": described, "parameters": parameters}).encode()
    return Call(Request("POST", path, [head, *blobs], len(head)), _read_tensors)


def _read_tensors(reply: Reply) -> dict[str, Array]:
    outputs = {}
    body, end = memoryview(reply.body), reply.json_length
    for output in json.loads(reply.body[:end])["outputs"]:
        start, end = end, end + output["parameters"]["binary_data_size"]
        outputs[output["name"]] = read_output(output["name"], output["datatype"], output["shape"], body[start:end])
    return outputs
