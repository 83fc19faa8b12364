"""`inference.GRPCInferenceService`: the Open Inference Protocol."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import load_parameters, rules
from tensorpier_server.api.extensions import PARAMETERS, REGION, Extensions
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Context, Method, status_of, text_of
from tensorpier_server.api.grpc.infer_replies import InferReply
from tensorpier_server.api.grpc.streams import StreamMethod
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.common import tracing
from tensorpier_server.engine.core import Core
from tensorpier_server.engine.dispatching import Urgency
from tensorpier_server.engine.running import Call
from tensorpier_server.tenants.in_flight import ByteReservation

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_OF_A_REQUEST = ("timeout", "priority", *_SEQUENCE)
_FINAL = "triton_final_response"


class InferenceService:
    def __init__(self, core: Core) -> None:
        self._core = core

    def methods(self) -> dict[str, Method]:
        return {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelInfer": self._infer,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
            "SystemSharedMemoryStatus": self._regions,
            "SystemSharedMemoryRegister": self._register_region,
            "SystemSharedMemoryUnregister": self._unregister_regions,
            "CudaSharedMemoryStatus": self._cuda_regions,
            "CudaSharedMemoryUnregister": self._unregister_cuda_regions,
        }

    def stream_methods(self) -> dict[str, StreamMethod]:
        return {"ModelStreamInfer": StreamMethod(partial(self._infer, on_stream=True), _refusal_on_stream)}

    async def _live(self, request: object, context: Context, reservation: ByteReservation) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def _ready(self, request: object, context: Context, reservation: ByteReservation) -> pb.ServerReadyResponse:
        try:
            self._core.require_ready()
        except OdlaError as reason:
            context.set_trailing_metadata(status_of(reason))
            return pb.ServerReadyResponse(ready=False)
        return pb.ServerReadyResponse(ready=True)

    async def _server_metadata(
        self, request: object, context: Context, reservation: ByteReservation
    ) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**self._core.server_metadata())

    async def _model_ready(
        self, request: pb.ModelReadyRequest, context: Context, reservation: ByteReservation
    ) -> pb.ModelReadyResponse:
        try:
            self._core.require_model_ready(reservation.caller.tenant, request.name, request.version)
        except OdlaError as reason:
            context.set_trailing_metadata(status_of(reason))
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def _model_metadata(
        self, request: pb.ModelMetadataRequest, context: Context, reservation: ByteReservation
    ) -> pb.ModelMetadataResponse:
        return pb.ModelMetadataResponse(
            **await self._core.model_metadata(reservation.caller.tenant, request.name, request.version)
        )

    async def _model_config(
        self, request: pb.ModelConfigRequest, context: Context, reservation: ByteReservation
    ) -> pb.ModelConfigResponse:
        model = await self._core.describe(reservation.caller.tenant, request.name, request.version)
        return pb.ModelConfigResponse(config=model.config())

    async def _infer(
        self, request: pb.ModelInferRequest, context: Context, reservation: ByteReservation, on_stream: bool = False
    ) -> InferReply:
        urgency = _urgency(_values(request.parameters, _OF_A_REQUEST)) if request.parameters else rules.DEFAULT_URGENCY
        caller = reservation.caller
        rules.limit_tensors(request.inputs, request.outputs)
        inputs = await tensor_codec.decode_open(request, caller)
        extended = len(inputs) < len(request.inputs)
        wanted = []
        for output in request.outputs:
            wanted.append(output.name)
            if output.parameters:
                extended = True
        name, version, call = request.model_name, request.model_version, Call(reservation, urgency)
        in_regions: Container[str] = ()
        if extended:
            extensions = _extensions(self._core, request, call)
            model, answer = await extensions.infer(name, version, inputs, wanted)
            in_regions = extensions.in_regions
        else:
            model, answer = await self._core.running.infer(name, version, inputs, wanted, call)
        head = pb.ModelInferResponse(model_name=model.name, model_version=model.version, id=request.id)
        if on_stream:
            head.parameters[_FINAL].bool_param = True
        reply = InferReply(head, on_stream)
        await reply.add_outputs(answer, caller, in_regions)
        return reply

    async def _statistics(
        self, request: pb.ModelStatisticsRequest, context: Context, reservation: ByteReservation
    ) -> pb.ModelStatisticsResponse:
        return pb.ModelStatisticsResponse(
            model_stats=self._core.models.statistics(reservation.caller.tenant, request.name, request.version)
        )

    async def _index(
        self, request: pb.RepositoryIndexRequest, context: Context, reservation: ByteReservation
    ) -> pb.RepositoryIndexResponse:
        states = await self._core.models.index(reservation.caller.tenant, request.ready)
        return pb.RepositoryIndexResponse(models=states)

    async def _load(
        self, request: pb.RepositoryModelLoadRequest, context: Context, reservation: ByteReservation
    ) -> pb.RepositoryModelLoadResponse:
        config, files = load_parameters.from_grpc(request.parameters)
        await self._core.load(reservation.caller.tenant, request.model_name or request.repository_name, config, files)
        return pb.RepositoryModelLoadResponse()

    async def _unload(
        self, request: pb.RepositoryModelUnloadRequest, context: Context, reservation: ByteReservation
    ) -> pb.RepositoryModelUnloadResponse:
        await self._core.unload(reservation.caller.tenant, request.model_name or request.repository_name)
        return pb.RepositoryModelUnloadResponse()

    async def _regions(
        self, request: pb.SystemSharedMemoryStatusRequest, context: Context, reservation: ByteReservation
    ) -> pb.SystemSharedMemoryStatusResponse:
        regions: dict[str, Any] = {
            each["name"]: each for each in self._core.regions.status(reservation.caller, request.name)
        }
        return pb.SystemSharedMemoryStatusResponse(regions=regions)

    async def _register_region(
        self, request: pb.SystemSharedMemoryRegisterRequest, context: Context, reservation: ByteReservation
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._core.regions.register(reservation.caller, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def _unregister_regions(
        self, request: pb.SystemSharedMemoryUnregisterRequest, context: Context, reservation: ByteReservation
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._core.regions.unregister(reservation.caller, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def _cuda_regions(
        self, request: object, context: Context, reservation: ByteReservation
    ) -> pb.CudaSharedMemoryStatusResponse:
        return pb.CudaSharedMemoryStatusResponse()

    async def _unregister_cuda_regions(
        self, request: object, context: Context, reservation: ByteReservation
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()


def _refusal_on_stream(request: pb.ModelInferRequest, error: OdlaError) -> pb.ModelStreamInferResponse:
    reply = pb.ModelStreamInferResponse()
    reply.infer_response.parameters[_FINAL].bool_param = True
    # The id is cut, as a request that was refused for its size has no claim to count it.
    reply.error_message, reply.infer_response.id = text_of(error), request.id[:LOOP_BYTES]
    reply.infer_response.parameters["odla_status"].string_param = error.status.wire_name
    reply.infer_response.parameters["request_id"].string_param = tracing.current_id()
    return reply


def _extensions(core: Core, request: pb.ModelInferRequest, call: Call) -> Extensions:
    extensions = Extensions(core, call)
    for position, tensor in enumerate(request.inputs):
        if REGION in tensor.parameters:
            label = rules.input_label(tensor.name, position)
            rules.only_in_region(label, bool(tensor.contents.ListFields()))
            element = rules.input_type(label, tensor.datatype, open_protocol=True)
            extensions.add_input(tensor.name, label, element, tensor.shape[:], _values(tensor.parameters, PARAMETERS))
    for output in request.outputs:
        extensions.add_output(output.name, _values(output.parameters, PARAMETERS))
    return extensions


def _values(parameters: Mapping[str, pb.InferParameter], known: Sequence[str]) -> dict[str, object]:
    """Only those that mean something here, however many were sent."""
    return {name: value for name in known if name in parameters for _, value in parameters[name].ListFields()}


def _urgency(parameters: dict[str, object]) -> Urgency:
    rules.refuse_sequences(*map(parameters.get, _SEQUENCE))
    timeout, priority = parameters.get("timeout", 0), parameters.get("priority", 0)
    if type(timeout) is not int or type(priority) is not int:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority must be integers")
    return rules.urgency(timeout, priority)
