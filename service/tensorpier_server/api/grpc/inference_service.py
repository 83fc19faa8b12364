"""`inference.GRPCInferenceService`: the Open Inference Protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import load_parameters, rules
from tensorpier_server.api.extensions import PARAMETERS, REGION, Extensions
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Call, Method, status_of, text_of
from tensorpier_server.api.grpc.layouts import LayoutCache
from tensorpier_server.api.grpc.listings import Listings
from tensorpier_server.api.grpc.replies import FINAL, SerializedReply, infer_reply
from tensorpier_server.api.grpc.streams import StreamMethod, Write
from tensorpier_server.api.offloading import LOOP_BYTES
from tensorpier_server.api.regions import Regions
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelRequest
from tensorpier_server.tenants.request_context import RequestContext

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_OF_A_REQUEST = ("timeout", "priority", *_SEQUENCE)


class InferenceService:
    """The service's methods."""

    def __init__(self, engine: Engine, admin: Admin, regions: Regions) -> None:
        self._engine, self._admin, self._regions = engine, admin, regions
        self._layouts = LayoutCache()

    def methods(self) -> dict[str, Method]:
        return {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelInfer": self._infer,
            **Listings(self._admin).inference_methods(),
            "RepositoryModelLoad": self._load,
            "RepositoryModelUnload": self._unload,
            "SystemSharedMemoryStatus": self._region_status,
            "SystemSharedMemoryRegister": self._register_region,
            "SystemSharedMemoryUnregister": self._unregister_regions,
            "CudaSharedMemoryStatus": self._cuda_regions,
            "CudaSharedMemoryUnregister": self._unregister_cuda_regions,
        }

    def stream_methods(self) -> dict[str, StreamMethod]:
        return {"ModelStreamInfer": StreamMethod(self._infer_on_stream, _refusal_on_stream)}

    async def _live(self, request: object, call: Call, context: RequestContext) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=await self._admin.is_live())

    async def _ready(self, request: object, call: Call, context: RequestContext) -> pb.ServerReadyResponse:
        try:
            await self._admin.require_ready()
        except OdlaError as reason:
            call.rpc.set_trailing_metadata(status_of(reason))
            return pb.ServerReadyResponse(ready=False)
        return pb.ServerReadyResponse(ready=True)

    async def _server_metadata(self, request: object, call: Call, context: RequestContext) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**await self._admin.server_metadata())

    async def _model_ready(
        self, request: pb.ModelReadyRequest, call: Call, context: RequestContext
    ) -> pb.ModelReadyResponse:
        try:
            await self._admin.require_model_ready(context.caller.tenant, request.name, request.version)
        except OdlaError as reason:
            call.rpc.set_trailing_metadata(status_of(reason))
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def _infer(self, request: pb.ModelInferRequest, call: Call, context: RequestContext) -> SerializedReply:
        decoded, extensions = self._layouts.recall(request, context), None
        if decoded is None:
            decoded, extensions = await self._decode(request, context)
        response = await self._engine.infer(decoded, context)
        return await infer_reply(request.id, response, context.caller, extensions, on_stream=False)

    async def _infer_on_stream(
        self, request: pb.ModelInferRequest, context: RequestContext, write: Write
    ) -> SerializedReply:
        decoded, extensions = self._layouts.recall(request, context), None
        if decoded is None:
            decoded, extensions = await self._decode(request, context)
        with self._engine.stream(decoded, context) as responses:
            while True:
                response = await anext(responses)
                reply = await infer_reply(request.id, response, context.caller, extensions, on_stream=True)
                if response.final:
                    return reply
                await write(reply)

    async def _decode(
        self, request: pb.ModelInferRequest, context: RequestContext
    ) -> tuple[ModelRequest, Extensions | None]:
        schedule = _schedule_in(_values(request.parameters, _OF_A_REQUEST)) if request.parameters else (0, 0)
        rules.set_schedule(context, *schedule)
        rules.limit_tensors(request.inputs, request.outputs)
        inputs = await tensor_codec.decode_open(request, context, self._stage, self._engine.max_request)
        extended = len(inputs) < len(request.inputs)
        wanted = []
        for output in request.outputs:
            wanted.append(output.name)
            if output.parameters:
                extended = True
        decoded = ModelRequest(request.model_name, request.model_version, inputs, wanted)
        if not extended:
            self._layouts.learn(request, inputs, schedule, context)
            return decoded, None
        _add_extensions(extensions := Extensions(self._engine, self._regions, context), request)
        decoded.inputs = await extensions.with_region_inputs(inputs)
        return decoded, extensions

    def _stage(self, size: int) -> Array:
        return self._engine.allocate(size, False)

    async def _load(
        self, request: pb.RepositoryModelLoadRequest, call: Call, context: RequestContext
    ) -> pb.RepositoryModelLoadResponse:
        config, files = load_parameters.from_grpc(request.parameters)
        await self._admin.load(context.caller.tenant, request.model_name or request.repository_name, config, files)
        return pb.RepositoryModelLoadResponse()

    async def _unload(
        self, request: pb.RepositoryModelUnloadRequest, call: Call, context: RequestContext
    ) -> pb.RepositoryModelUnloadResponse:
        await self._admin.unload(context.caller.tenant, request.model_name or request.repository_name)
        return pb.RepositoryModelUnloadResponse()

    async def _region_status(
        self, request: pb.SystemSharedMemoryStatusRequest, call: Call, context: RequestContext
    ) -> pb.SystemSharedMemoryStatusResponse:
        regions: dict[str, Any] = {
            each["name"]: each for each in await self._regions.status(context.caller, request.name)
        }
        return pb.SystemSharedMemoryStatusResponse(regions=regions)

    async def _register_region(
        self, request: pb.SystemSharedMemoryRegisterRequest, call: Call, context: RequestContext
    ) -> pb.SystemSharedMemoryRegisterResponse:
        await self._regions.register(context.caller, request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    async def _unregister_regions(
        self, request: pb.SystemSharedMemoryUnregisterRequest, call: Call, context: RequestContext
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        await self._regions.unregister(context.caller, request.name)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def _cuda_regions(
        self, request: object, call: Call, context: RequestContext
    ) -> pb.CudaSharedMemoryStatusResponse:
        return pb.CudaSharedMemoryStatusResponse()

    async def _unregister_cuda_regions(
        self, request: object, call: Call, context: RequestContext
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()


def _refusal_on_stream(
    request: pb.ModelInferRequest, error: OdlaError, context: RequestContext
) -> pb.ModelStreamInferResponse:
    reply = pb.ModelStreamInferResponse()
    reply.infer_response.parameters[FINAL].bool_param = True
    # The id is cut, as a request that was refused for its size has no bytes reserved.
    reply.error_message, reply.infer_response.id = text_of(error), request.id[:LOOP_BYTES]
    reply.infer_response.parameters["odla_status"].string_param = error.status.wire_name
    reply.infer_response.parameters["request_id"].string_param = context.id
    return reply


def _add_extensions(extensions: Extensions, request: pb.ModelInferRequest) -> None:
    for position, tensor in enumerate(request.inputs):
        if REGION in tensor.parameters:
            label = rules.input_label(tensor.name, position)
            rules.only_in_region(label, bool(tensor.contents.ListFields()))
            element = rules.input_type(label, tensor.datatype, open_protocol=True)
            extensions.add_input(tensor.name, label, element, tensor.shape[:], _values(tensor.parameters, PARAMETERS))
    for output in request.outputs:
        extensions.add_output(output.name, _values(output.parameters, PARAMETERS))


def _values(parameters: Mapping[str, pb.InferParameter], known: Sequence[str]) -> dict[str, object]:
    """Only those that mean something here, however many were sent."""
    return {name: value for name in known if name in parameters for _, value in parameters[name].ListFields()}


def _schedule_in(parameters: dict[str, object]) -> tuple[int, int]:
    """The timeout and the priority."""
    rules.refuse_sequences(*map(parameters.get, _SEQUENCE))
    timeout, priority = parameters.get("timeout", 0), parameters.get("priority", 0)
    if type(timeout) is not int or type(priority) is not int:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority must be integers")
    return timeout, priority
