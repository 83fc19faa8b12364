"""`inference.GRPCInferenceService`: the Open Inference Protocol."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier.protocol.tensors import Array
from tensorpier_server.api import extras, load_parameters, rules
from tensorpier_server.api.extensions import PARAMETERS, REGION, Extensions
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Call, Method, status_of, text_of
from tensorpier_server.api.grpc.layouts import LayoutCache
from tensorpier_server.api.grpc.listings import Listings
from tensorpier_server.api.grpc.replies import FINAL, SerializedReply, infer_reply
from tensorpier_server.api.grpc.streams import StreamedRequest, StreamMethod
from tensorpier_server.api.regions import Regions
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelRequest
from tensorpier_server.tenants.offloading import LOOP_BYTES
from tensorpier_server.tenants.request_context import RequestContext

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_EMPTY_FINAL = "triton_enable_empty_final_response"
_MODELS_REMEMBERED = 256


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
        if request_id := request.id:
            context.extras = extras.with_id(context.extras, request_id)
        response = await self._engine.infer(decoded, context)
        return await infer_reply(request_id, response, context.caller, extensions, on_stream=False)

    async def _infer_on_stream(
        self, request: pb.ModelInferRequest, context: RequestContext, streamed: StreamedRequest
    ) -> SerializedReply | None:
        decoded, extensions = self._layouts.recall(request, context), None
        if decoded is None:
            decoded, extensions = await self._decode(request, context)
        if request_id := request.id:
            context.extras = extras.with_id(context.extras, request_id)
        if sequence_id := context.extras is not None and context.extras.sequence_id:
            await streamed.wait_for_earlier()
        streamed.let_later_pass()
        model, asking = (decoded.model, decoded.version), None
        with self._engine.stream(decoded, context) as responses:
            if sequence_id:
                streamed.join_sequence((decoded.model, sequence_id), responses)
            if (decoupled := streamed.decoupled_models.get(model)) is None:
                asking = asyncio.create_task(self._ask_if_decoupled(model, context, streamed))
            elif decoupled:
                streamed.leave_order()
            try:
                response = await anext(responses)
            finally:
                if asking is not None:
                    asking.cancel()
            assert response.model is not None
            if response.model.decoupled is not decoupled:
                _note_if_decoupled(model, decoupled := response.model.decoupled, streamed)
            while not response.final:
                await streamed.write(await infer_reply(request_id, response, context.caller, extensions, True))
                response = await anext(responses)
        if decoupled and not response.outputs and not _wants_empty_final(request):
            return None
        return await infer_reply(request_id, response, context.caller, extensions, on_stream=True)

    async def _ask_if_decoupled(
        self, model: tuple[str, str], context: RequestContext, streamed: StreamedRequest
    ) -> None:
        """The first response would tell, but a decoupled model may send none until it has had later requests."""
        with contextlib.suppress(OdlaError):  # the request itself reports it
            _note_if_decoupled(model, (await self._engine.describe(context.caller.tenant, *model)).decoupled, streamed)

    async def _decode(
        self, request: pb.ModelInferRequest, context: RequestContext
    ) -> tuple[ModelRequest, Extensions | None]:
        schedule = 0, 0
        if given := request.parameters:
            extras.require_few(given)
            parameters = _values(given, list(given))
            schedule, context.extras = _schedule_in(parameters), extras.extras_in(parameters)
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


def _note_if_decoupled(model: tuple[str, str], decoupled: bool, streamed: StreamedRequest) -> None:
    if len(known := streamed.decoupled_models) >= _MODELS_REMEMBERED:
        known.clear()
    known[model] = decoupled
    if decoupled:
        streamed.leave_order()


def _wants_empty_final(request: pb.ModelInferRequest) -> bool:
    return _EMPTY_FINAL in request.parameters and request.parameters[_EMPTY_FINAL].bool_param


def _refusal_on_stream(
    request: pb.ModelInferRequest, error: OdlaError, context: RequestContext
) -> pb.ModelStreamInferResponse:
    reply = pb.ModelStreamInferResponse()
    reply.infer_response.parameters[FINAL].bool_param = True
    # The id is cut, as a request that was refused for its size has no bytes reserved.
    reply.error_message, reply.infer_response.id = text_of(error), request.id[:LOOP_BYTES]
    reply.infer_response.parameters["odla_status"].string_param = error.status.wire_name
    reply.infer_response.parameters["request_id"].string_param = context.id
    if milliseconds := rules.retry_after_ms(error):
        reply.infer_response.parameters["retry_after_ms"].int64_param = milliseconds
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
    timeout, priority = parameters.get("timeout", 0), parameters.get("priority", 0)
    if type(timeout) is not int or type(priority) is not int:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority must be integers")
    return timeout, priority
