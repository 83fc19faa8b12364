"""Calls as HTTP requests. Tensors always travel as binary data after the JSON."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

from tensorpier._calls import Call
from tensorpier._http.bodies import FrameReader, JsonBody, TensorBody
from tensorpier._http.messages import Request
from tensorpier._results import Outputs
from tensorpier._work import Input, Work
from tensorpier.protocol import tensors
from tensorpier.protocol.documents import (
    CreatedComputation,
    LocalOffer,
    ModelMetadata,
    ModelState,
    OpSchema,
    Renewal,
    ServerDevices,
    ServerStatus,
    UploadTicket,
    UsageReport,
)
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.overview import Overview
from tensorpier.protocol.tensors import Shape


class HttpDialect:
    """The `Dialect` for HTTP."""

    has_streams = False

    def status(self) -> Call[ServerStatus]:
        return _json_call("GET", "/v1/status")

    def devices(self) -> Call[ServerDevices]:
        return _json_call("GET", "/v1/devices")

    def models(self) -> Call[list[ModelState]]:
        return _json_call("POST", "/v2/repository/index")

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]:
        return _json_call("GET", f"/v2{_model_path(model, version)}")

    def load(self, model: str) -> Call[None]:
        return _command("POST", f"/v2/repository{_model_path(model)}/load")

    def unload(self, model: str) -> Call[None]:
        return _command("POST", f"/v2/repository{_model_path(model)}/unload")

    def pin(self, model: str, version: str) -> Call[None]:
        return _command("POST", f"/v1{_model_path(model, version)}/pin")

    def unpin(self, model: str) -> Call[None]:
        return _command("POST", f"/v1{_model_path(model)}/unpin")

    def carry(self, work: Work) -> Call[Outputs[Any]]:
        if work.kind == "infer":
            return _model_call(work, "infer")
        parameters = _run_parameters(work.priority, work.keep)
        if work.kind == "run_op":
            return _tensor_call(
                _op_path(work.op, "run"), {**_op_fields(work.op), "parameters": parameters}, work.inputs
            )
        if work.kind == "put":
            return _tensor_call("/v1/tensors", {"parameters": {"keep": work.keep}}, work.inputs)
        body = json.dumps({"parameters": parameters}).encode()
        return Call(
            Request("POST", f"{_tensor_path(work.target)}/read", [body], receiver=TensorBody), TensorBody.outputs
        )

    def transfer(self, work: Work) -> None:
        """A body is a stream already."""

    def stream(self, work: Work) -> tuple[Request, type[FrameReader]]:
        return _model_call(work, "stream").request, FrameReader

    def offer_local(self, host: str) -> Call[LocalOffer]:
        call = _json_call("POST", "/v1/local", {"host": host})
        return Call(call.request._replace(urgent=True), call.read)

    def ops(self) -> Call[list[OpSchema]]:
        return _json_call("GET", "/v1/ops")

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]:
        asked = _json_call("POST", _op_path(call, "shapes"), {"shapes": shapes, **_op_fields(call)})
        return asked.then(lambda reply: [tuple(shape) for shape in reply["shapes"]])

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]:
        asked = _json_call("POST", _op_path(call, "dtypes"), {"datatypes": datatypes, **_op_fields(call)})
        return asked.then(lambda reply: reply["datatypes"])

    def free_tensor(self, tensor_id: str) -> Call[None]:
        return _command("DELETE", _tensor_path(tensor_id))

    def renew_tensors(self, ids: Sequence[str]) -> Call[Renewal]:
        call = _json_call("POST", "/v1/tensors/renew", {"ids": ids})
        return Call(call.request._replace(urgent=True), call.read)

    def create_computation(self, description: bytes, constants: Mapping[str, Input]) -> Call[CreatedComputation]:
        call = _tensor_call(
            "/v1/computations", {"computation": json.loads(description)}, constants.items(), "constants"
        )
        return Call(call.request._replace(receiver=JsonBody), JsonBody.document)

    def free_computation(self, computation_id: str) -> Call[None]:
        return _command("DELETE", f"/v1/computations/{quote(computation_id, safe='')}")

    def begin_upload(self, model: str, sizes: Mapping[str, int]) -> Call[UploadTicket]:
        files = [{"path": path, "size": size} for path, size in sizes.items()]
        return _json_call("POST", "/v1/uploads", {"name": model, "files": files})

    def write_upload(self, upload_id: str, position: int, offset: int, chunk: bytes) -> Call[None]:
        return _command("PUT", f"{_upload_path(upload_id)}/files/{position}/{offset}", chunk)

    def finish_upload(self, upload_id: str) -> Call[None]:
        return _command("POST", f"{_upload_path(upload_id)}/finish")

    def cancel_upload(self, upload_id: str) -> Call[None]:
        return _command("DELETE", _upload_path(upload_id))

    def overview(self) -> Call[Overview]:
        return _json_call("GET", "/v1/overview")

    def usage(self, since: str, until: str) -> Call[list[UsageReport]]:
        return _json_call("GET", f"/v1/usage?{urlencode({'since': since, 'until': until})}")


def _model_path(model: str, version: str = "") -> str:
    return f"/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


def _model_call(work: Work, action: str) -> Call[Outputs[Any]]:
    parameters = {**_run_parameters(work.priority, work.keep), **work.parameters}
    if work.stacked:
        parameters["stacked"] = work.stacked
    fields = {"outputs": [{"name": name} for name in work.outputs], "parameters": parameters}
    return _tensor_call(f"/v1{_model_path(work.target, work.version)}/{action}", fields, work.inputs)


def _tensor_path(tensor_id: str) -> str:
    return f"/v1/tensors/{quote(tensor_id, safe='')}"


def _upload_path(upload_id: str) -> str:
    return f"/v1/uploads/{quote(upload_id, safe='')}"


def _op_path(call: OpCall, action: str) -> str:
    return f"/v1/ops/{quote(call.op, safe='')}/{action}"


def _op_fields(call: OpCall) -> dict[str, Any]:
    struct = None if call.struct is None else base64.b64encode(call.struct).decode()
    return {"params": call.params, "param_struct": struct}


def _run_parameters(priority: int, keep: str) -> dict[str, Any]:
    return {"keep": keep, "priority": priority} if keep else {"binary_data_output": True, "priority": priority}


def _command(method: str, path: str, *parts: bytes) -> Call[None]:
    return Call(Request(method, path, parts), lambda _: None)


def _json_call(method: str, path: str, body: object = None) -> Call[Any]:
    parts = [] if body is None else [json.dumps(body).encode()]
    return Call(Request(method, path, parts), JsonBody.document)


def _tensor_call(
    path: str, fields: Mapping[str, Any], inputs: Iterable[tuple[str, Input]], key: str = "inputs"
) -> Call[Outputs[Any]]:
    described: list[dict[str, Any]] = []
    blobs = []
    for name, given in inputs:
        if isinstance(given, str):
            described.append({"name": name, "resident": given})
            continue
        blobs.append(tensors.to_raw(given))
        datatype, size = ElementType.of(given.dtype).name, {"binary_data_size": len(blobs[-1])}
        described.append({"name": name, "datatype": datatype, "shape": given.shape, "parameters": size})
    head = json.dumps({**fields, key: described}).encode()
    return Call(Request("POST", path, [head, *blobs], len(head), TensorBody), TensorBody.outputs)
