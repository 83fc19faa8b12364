"""Calls as gRPC requests: a method's full name and a serialised message, or else a maker of a `Conversation`."""

import json
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from tensorpier._calls import Call
from tensorpier._grpc.conversations import SingleCall, StreamReader, Transfer
from tensorpier._grpc.tensor_messages import ACCELERATOR, add_tensors, inline_call, op_fields
from tensorpier._results import Outputs
from tensorpier._work import Input, Work
from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol import inference_pb
from tensorpier.protocol.documents import (
    CreatedComputation,
    LocalOffer,
    ModelMetadata,
    ModelState,
    OpSchema,
    Renewal,
    ServerDevices,
    ServerStatus,
    TensorMetadata,
    UploadTicket,
    UsageReport,
)
from tensorpier.protocol.op_call import OpCall
from tensorpier.protocol.overview import Overview
from tensorpier.protocol.tensors import Shape

_Reply = TypeVar("_Reply", bound=Message)

_INFERENCE = "/inference.GRPCInferenceService/"


class GrpcDialect:
    """The `Dialect` for gRPC."""

    has_streams = True

    def status(self) -> Call[ServerStatus]:
        call = _call(ACCELERATOR + "Status", pb.StatusRequest(), pb.StatusResponse)
        return call.then(lambda reply: cast(ServerStatus, _fields(reply)))

    def devices(self) -> Call[ServerDevices]:
        call = _call(ACCELERATOR + "ListDevices", pb.ListDevicesRequest(), pb.ListDevicesResponse)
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

    def pin(self, model: str, version: str) -> Call[None]:
        return _command(ACCELERATOR + "PinModel", pb.PinModelRequest(model_name=model, model_version=version))

    def unpin(self, model: str) -> Call[None]:
        return _command(ACCELERATOR + "UnpinModel", pb.UnpinModelRequest(model_name=model))

    def carry(self, work: Work) -> Call[Outputs[Any]]:
        return Call(partial(SingleCall, inline_call(work)[0].SerializeToString()), SingleCall.outputs)

    def transfer(self, work: Work) -> Call[Outputs[Any]]:
        return Call(partial(Transfer, work), Transfer.outputs)

    def stream(self, work: Work) -> tuple[tuple[str, bytes], type[StreamReader]]:
        return (ACCELERATOR + "Stream", inline_call(work)[1].SerializeToString()), StreamReader

    def offer_local(self, host: str) -> Call[LocalOffer]:
        call = _call(ACCELERATOR + "OfferLocal", pb.OfferLocalRequest(host=host), pb.OfferLocalResponse)
        return call.then(lambda reply: cast(LocalOffer, _fields(reply)))

    def ops(self) -> Call[list[OpSchema]]:
        call = _call(ACCELERATOR + "ListOps", pb.ListOpsRequest(), pb.ListOpsResponse)
        return call.then(lambda reply: [json.loads(op.schema_json) for op in reply.ops])

    def op_shapes(self, call: OpCall, shapes: Sequence[Shape]) -> Call[list[Shape]]:
        request = pb.OpRequest(**op_fields(call), inputs=[pb.Tensor(shape=shape) for shape in shapes])
        asked = _call(ACCELERATOR + "OpShapes", request, pb.OpShapesResponse)
        return asked.then(lambda reply: [tuple(shape.dims) for shape in reply.shapes])

    def op_dtypes(self, call: OpCall, datatypes: Sequence[str]) -> Call[list[str]]:
        request = pb.OpRequest(**op_fields(call), inputs=[pb.Tensor(datatype=datatype) for datatype in datatypes])
        return _call(ACCELERATOR + "OpDtypes", request, pb.OpDtypesResponse).then(lambda reply: list(reply.datatypes))

    def free_tensor(self, tensor_id: str) -> Call[None]:
        return _command(ACCELERATOR + "FreeTensor", pb.ById(id=tensor_id))

    def renew_tensors(self, ids: Sequence[str]) -> Call[Renewal]:
        call = _call(ACCELERATOR + "RenewTensors", pb.RenewTensorsRequest(ids=ids), pb.RenewTensorsResponse)
        return call.then(lambda reply: Renewal(lease_seconds=reply.lease_seconds, gone=list(reply.gone)))

    def create_computation(self, description: bytes, constants: Mapping[str, Input]) -> Call[CreatedComputation]:
        request = pb.CreateComputationRequest(computation_json=description.decode())
        add_tensors(request.constants, constants.items())
        call = _call(ACCELERATOR + "CreateComputation", request, pb.CreateComputationResponse)
        return call.then(lambda reply: cast(CreatedComputation, _fields(reply)))

    def free_computation(self, computation_id: str) -> Call[None]:
        return _command(ACCELERATOR + "FreeComputation", pb.ById(id=computation_id))

    def begin_upload(self, model: str, sizes: Mapping[str, int]) -> Call[UploadTicket]:
        files = [pb.BeginUploadRequest.File(path=path, size=size) for path, size in sizes.items()]
        request = pb.BeginUploadRequest(name=model, files=files)
        call = _call(ACCELERATOR + "BeginUpload", request, pb.BeginUploadResponse)
        return call.then(lambda reply: cast(UploadTicket, _fields(reply)))

    def write_upload(self, upload_id: str, position: int, offset: int, chunk: bytes) -> Call[None]:
        request = pb.WriteUploadRequest(id=upload_id, file=position, offset=offset, data=chunk)
        return _command(ACCELERATOR + "WriteUpload", request)

    def finish_upload(self, upload_id: str) -> Call[None]:
        return _command(ACCELERATOR + "FinishUpload", pb.ById(id=upload_id))

    def cancel_upload(self, upload_id: str) -> Call[None]:
        return _command(ACCELERATOR + "CancelUpload", pb.ById(id=upload_id))

    def overview(self) -> Call[Overview]:
        call = _call(ACCELERATOR + "Overview", pb.OverviewRequest(), pb.OverviewResponse)
        return call.then(lambda reply: cast(Overview, json.loads(reply.overview_json)))

    def usage(self, since: str, until: str) -> Call[list[UsageReport]]:
        call = _call(ACCELERATOR + "Usage", pb.UsageRequest(since=since, until=until), pb.UsageResponse)
        return call.then(lambda reply: [cast(UsageReport, _fields(tenant)) for tenant in reply.tenants])


def _call(method: str, request: Message, reply: type[_Reply]) -> Call[_Reply]:
    return Call((method, request.SerializeToString()), reply.FromString)


def _command(method: str, request: Message) -> Call[None]:
    return Call((method, request.SerializeToString()), lambda _: None)


def _fields(message: Message) -> dict[str, Any]:
    """A message as the dict that the HTTP route gives. An optional field that is not set is None."""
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
