"""Calls as gRPC requests: a method's full name and a serialised message."""

import json
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from tensorpier._calls import Call, Input, kept_output, read_output
from tensorpier._results import Outputs
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import inference_pb, tensors
from tensorpier.protocol.documents import (
    CreatedComputation,
    ModelMetadata,
    ModelState,
    OpSchema,
    Renewal,
    ServerDevices,
    ServerStatus,
    TenantUsage,
    TensorMetadata,
    UploadTicket,
)
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.tensors import Array, Shape

_Reply = TypeVar("_Reply", bound=Message)

_ACCELERATOR = "/tensorpier.v1.Accelerator/"
_INFERENCE = "/inference.GRPCInferenceService/"


class GrpcDialect:
    def status(self) -> Call[ServerStatus]:
        call = _call(_ACCELERATOR + "Status", pb.StatusRequest(), pb.StatusResponse)
        return call.then(lambda reply: cast(ServerStatus, _fields(reply)))

    def devices(self) -> Call[ServerDevices]:
        call = _call(_ACCELERATOR + "ListDevices", pb.ListDevicesRequest(), pb.ListDevicesResponse)
        return call.then(lambda reply: cast(ServerDevices, _fields(reply)))

    def models(self) -> Call[list[ModelState]]:
        request = inference_pb.RepositoryIndexRequest()
        call = _call(_INFERENCE + "RepositoryIndex", request, inference_pb.RepositoryIndexResponse)
        return call.then(lambda reply: [cast(ModelState, _fields(model)) for model in reply.models])

    def model_metadata(self, model: str, version: str) -> Call[ModelMetadata]:
        request = inference_pb.ModelMetadataRequest(name=model, version=version)
        return _call(_INFERENCE + "ModelMetadata", request, inference_pb.ModelMetadataResponse).then(_read_metadata)

    def load(self, model: str) -> Call[None]:
        request = inference_pb.RepositoryModelLoadRequest(model_name=model)
        return _command(_INFERENCE + "RepositoryModelLoad", request)

    def unload(self, model: str) -> Call[None]:
        request = inference_pb.RepositoryModelUnloadRequest(model_name=model)
        return _command(_INFERENCE + "RepositoryModelUnload", request)

    def infer(
        self, model: str, version: str, inputs: Mapping[str, Input], outputs: Sequence[str], priority: int, keep: str
    ) -> Call[Outputs[Any]]:
        request = pb.InferRequest(
            model_name=model, model_version=version, outputs=outputs, priority=priority, keep=keep
        )
        return _tensor_call("Infer", request, inputs.items())

    def ops(self) -> Call[list[OpSchema]]:
        call = _call(_ACCELERATOR + "ListOps", pb.ListOpsRequest(), pb.ListOpsResponse)
        return call.then(lambda reply: [json.loads(op.schema_json) for op in reply.ops])

    def run_op(self, call: OpCall, inputs: Sequence[Input], priority: int, keep: str) -> Call[Outputs[Any]]:
        return _tensor_call("RunOp", _op_request(call, priority=priority, keep=keep), [("", given) for given in inputs])

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]:
        request = _op_request(call, inputs=[pb.Tensor(shape=shape) for shape in shapes])
        asked = _call(_ACCELERATOR + "OpShapes", request, pb.OpShapesResponse)
        return asked.then(lambda reply: [tuple(shape.dims) for shape in reply.shapes])

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]:
        request = _op_request(call, inputs=[pb.Tensor(datatype=datatype) for datatype in datatypes])
        return _call(_ACCELERATOR + "OpDtypes", request, pb.OpDtypesResponse).then(lambda reply: list(reply.datatypes))

    def put_tensor(self, array: Array, keep: str) -> Call[Outputs[Any]]:
        return _tensor_call("PutTensors", pb.PutTensorsRequest(keep=keep), [("", array)])

    def read_tensor(self, tensor_id: str) -> Call[Outputs[Any]]:
        return _call(_ACCELERATOR + "ReadTensor", pb.ById(id=tensor_id), pb.TensorsResponse).then(_read_tensors)

    def free_tensor(self, tensor_id: str) -> Call[None]:
        return _command(_ACCELERATOR + "FreeTensor", pb.ById(id=tensor_id))

    def renew_tensors(self, ids: Sequence[str]) -> Call[Renewal]:
        call = _call(_ACCELERATOR + "RenewTensors", pb.RenewTensorsRequest(ids=ids), pb.RenewTensorsResponse)
        return call.then(lambda reply: Renewal(lease_seconds=reply.lease_seconds, gone=list(reply.gone)))

    def create_computation(self, description: bytes, constants: Mapping[str, Input]) -> Call[CreatedComputation]:
        request = pb.CreateComputationRequest(computation_json=description.decode())
        _add_tensors(request.constants, constants.items())
        call = _call(_ACCELERATOR + "CreateComputation", request, pb.CreateComputationResponse)
        return call.then(lambda reply: cast(CreatedComputation, _fields(reply)))

    def free_computation(self, computation_id: str) -> Call[None]:
        return _command(_ACCELERATOR + "FreeComputation", pb.ById(id=computation_id))

    def begin_upload(self, model: str, sizes: Mapping[str, int]) -> Call[UploadTicket]:
        files = [pb.BeginUploadRequest.File(path=path, size=size) for path, size in sizes.items()]
        request = pb.BeginUploadRequest(name=model, files=files)
        call = _call(_ACCELERATOR + "BeginUpload", request, pb.BeginUploadResponse)
        return call.then(lambda reply: cast(UploadTicket, _fields(reply)))

    def write_upload(self, upload_id: str, position: int, offset: int, chunk: bytes) -> Call[None]:
        request = pb.WriteUploadRequest(id=upload_id, file=position, offset=offset, data=chunk)
        return _command(_ACCELERATOR + "WriteUpload", request)

    def finish_upload(self, upload_id: str) -> Call[None]:
        return _command(_ACCELERATOR + "FinishUpload", pb.ById(id=upload_id))

    def cancel_upload(self, upload_id: str) -> Call[None]:
        return _command(_ACCELERATOR + "CancelUpload", pb.ById(id=upload_id))

    def usage(self) -> Call[list[TenantUsage]]:
        call = _call(_ACCELERATOR + "Usage", pb.UsageRequest(), pb.UsageResponse)
        return call.then(lambda reply: [cast(TenantUsage, _fields(tenant)) for tenant in reply.tenants])


def _call(method: str, request: Message, reply: type[_Reply]) -> Call[_Reply]:
    return Call((method, request.SerializeToString()), reply.FromString)


def _command(method: str, request: Message) -> Call[None]:
    return Call((method, request.SerializeToString()), lambda _: None)


def _tensor_call(
    method: str, request: pb.InferRequest | pb.OpRequest | pb.PutTensorsRequest, inputs: Iterable[tuple[str, Input]]
) -> Call[Outputs[Any]]:
    _add_tensors(request.inputs, inputs)
    return _call(_ACCELERATOR + method, request, pb.TensorsResponse).then(_read_tensors)


def _add_tensors(field: Any, inputs: Iterable[tuple[str, Input]]) -> None:
    size = 0
    for name, given in inputs:
        if isinstance(given, str):
            field.add(name=name, resident=given)
            continue
        raw = tensors.to_raw(given)
        size += len(raw)
        if size > tensors.MAX_GRPC_TENSOR_BYTES:
            raise Cause.TOO_LARGE.error(
                f"the inputs are at least {size} bytes, over gRPC's limit of {tensors.MAX_GRPC_TENSOR_BYTES}; use HTTP"
            )
        field.add(name=name, datatype=ElementType.of(given.dtype).name, shape=given.shape, data=bytes(raw))


def _op_request(call: OpCall, **fields: Any) -> pb.OpRequest:
    return pb.OpRequest(op=call.op, params_json=json.dumps(call.params), param_struct=call.struct, **fields)


def _fields(message: Message) -> dict[str, Any]:
    """As the HTTP door gives them. An optional field that is not set is None."""
    unset = {
        field.name for field in message.DESCRIPTOR.fields if field.has_presence and not message.HasField(field.name)
    }
    return {
        name: None if name in unset else _plain(getattr(message, name)) for name in message.DESCRIPTOR.fields_by_name
    }


def _plain(value: object) -> object:
    if isinstance(value, Message):
        return _fields(value)
    if isinstance(value, Mapping):
        return dict(value)
    return [_plain(entry) for entry in value] if isinstance(value, MutableSequence) else value


def _read_tensors(reply: pb.TensorsResponse) -> Outputs[Any]:
    outputs: Outputs[Any] = Outputs()
    for out in reply.outputs:
        if out.resident:
            outputs[out.name] = kept_output(out.resident, out.datatype, out.shape, reply.lease_seconds)
        else:
            outputs[out.name] = read_output(out.name, out.datatype, out.shape[:], out.data)
    outputs.queue_seconds, outputs.device_seconds = reply.queue_time_us / 1e6, reply.device_time_us / 1e6
    return outputs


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
