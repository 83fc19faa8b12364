"""Calls as gRPC requests: a method's full name and a serialised message."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from tensorpier._calls import Call, OpCall, read_output
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import inference_pb, tensors
from tensorpier.protocol.documents import ModelMetadata, ModelState, OpSchema, ServerStatus, TensorMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape

_Reply = TypeVar("_Reply", bound=Message)

_ACCELERATOR = "/tensorpier.v1.Accelerator/"
_INFERENCE = "/inference.GRPCInferenceService/"


class GrpcDialect:
    def status(self) -> Call[ServerStatus]:
        call = _call(_ACCELERATOR + "Status", pb.StatusRequest(), pb.StatusResponse)
        return call.then(lambda reply: cast(ServerStatus, _fields(reply)))

    def models(self) -> Call[list[ModelState]]:
        request = inference_pb.RepositoryIndexRequest()
        call = _call(_INFERENCE + "RepositoryIndex", request, inference_pb.RepositoryIndexResponse)
        return call.then(lambda reply: [cast(ModelState, _fields(model)) for model in reply.models])

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]:
        request = inference_pb.ModelMetadataRequest(name=model, version=version)
        return _call(_INFERENCE + "ModelMetadata", request, inference_pb.ModelMetadataResponse).then(_read_metadata)

    def load(self, model: str) -> Call[None]:
        request = inference_pb.RepositoryModelLoadRequest(model_name=model)
        return Call((_INFERENCE + "RepositoryModelLoad", request.SerializeToString()), lambda _: None)

    def unload(self, model: str) -> Call[None]:
        request = inference_pb.RepositoryModelUnloadRequest(model_name=model)
        return Call((_INFERENCE + "RepositoryModelUnload", request.SerializeToString()), lambda _: None)

    def infer(
        self, model: str, version: str, inputs: Mapping[str, Array], outputs: Sequence[str], priority: int
    ) -> Call[dict[str, Array]]:
        request = pb.InferRequest(model_name=model, model_version=version, outputs=outputs, priority=priority)
        return _tensor_call("Infer", request, inputs.items())

    def ops(self) -> Call[list[OpSchema]]:
        call = _call(_ACCELERATOR + "ListOps", pb.ListOpsRequest(), pb.ListOpsResponse)
        return call.then(lambda reply: [json.loads(op.schema_json) for op in reply.ops])

    def run_op(self, call: OpCall, inputs: Sequence[Array], priority: int) -> Call[dict[str, Array]]:
        return _tensor_call("RunOp", _op_request(call, priority=priority), [("", array) for array in inputs])

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]:
        request = _op_request(call, inputs=[pb.Tensor(shape=shape) for shape in shapes])
        asked = _call(_ACCELERATOR + "OpShapes", request, pb.OpShapesResponse)
        return asked.then(lambda reply: [tuple(shape.dims) for shape in reply.shapes])

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]:
        request = _op_request(call, inputs=[pb.Tensor(datatype=datatype) for datatype in datatypes])
        return _call(_ACCELERATOR + "OpDtypes", request, pb.OpDtypesResponse).then(lambda reply: list(reply.datatypes))


def _call(method: str, request: Message, reply: type[_Reply]) -> Call[_Reply]:
    return Call((method, request.SerializeToString()), reply.FromString)


def _tensor_call(
    method: str, request: pb.InferRequest | pb.OpRequest, inputs: Iterable[tuple[str, Array]]
) -> Call[dict[str, Array]]:
    size = 0
    for name, array in inputs:
        raw = tensors.to_raw(array)
        size += len(raw)
        if size > tensors.MAX_GRPC_TENSOR_BYTES:
            raise Cause.TOO_LARGE.error(
                f"the inputs are at least {size} bytes, over gRPC's limit of {tensors.MAX_GRPC_TENSOR_BYTES}; use HTTP"
            )
        request.inputs.add(name=name, datatype=ElementType.of(array.dtype).name, shape=array.shape, data=bytes(raw))
    return _call(_ACCELERATOR + method, request, pb.TensorsResponse).then(_read_tensors)


def _op_request(call: OpCall, **fields: Any) -> pb.OpRequest:
    return pb.OpRequest(op=call.op, params_json=json.dumps(call.params), param_struct=call.struct, **fields)


def _fields(message: Message) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _read_tensors(reply: pb.TensorsResponse) -> dict[str, Array]:
    return {out.name: read_output(out.name, out.datatype, out.shape[:], out.data) for out in reply.outputs}


def _read_metadata(reply: inference_pb.ModelMetadataResponse) -> ModelMetadata:
    def described(specs: Iterable[inference_pb.ModelMetadataResponse.TensorMetadata]) -> list[TensorMetadata]:
        return [{"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)} for spec in specs]

    return {
        "name": reply.name,
        "versions": list(reply.versions),
        "platform": reply.platform,
        "inputs": described(reply.inputs),
        "outputs": described(reply.outputs),
    }
