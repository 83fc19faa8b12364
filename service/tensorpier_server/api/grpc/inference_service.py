"""`inference.GRPCInferenceService`: the Open Inference Protocol."""

from collections.abc import Mapping

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.api import rules
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Context, Method, caller_of, status_of
from tensorpier_server.core import Core
from tensorpier_server.targets import Urgency

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_KNOWN = ("timeout", "priority", "shared_memory_region", "classification", *_SEQUENCE)
_DEFAULT_URGENCY = Urgency()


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
            "CudaSharedMemoryStatus": self._cuda_regions,
            "CudaSharedMemoryUnregister": self._unregister_cuda_regions,
        }

    async def _live(self, request: object, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def _ready(self, request: object, context: Context) -> pb.ServerReadyResponse:
        try:
            self._core.require_ready()
        except OdlaError as reason:
            context.set_trailing_metadata(status_of(reason))
            return pb.ServerReadyResponse(ready=False)
        return pb.ServerReadyResponse(ready=True)

    async def _server_metadata(self, request: object, context: Context) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**self._core.server_metadata())

    async def _model_ready(self, request: pb.ModelReadyRequest, context: Context) -> pb.ModelReadyResponse:
        try:
            self._core.require_model_ready(request.name, request.version)
        except OdlaError as reason:
            context.set_trailing_metadata(status_of(reason))
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def _model_metadata(self, request: pb.ModelMetadataRequest, context: Context) -> pb.ModelMetadataResponse:
        return pb.ModelMetadataResponse(**self._core.model_metadata(request.name, request.version))

    async def _model_config(self, request: pb.ModelConfigRequest, context: Context) -> pb.ModelConfigResponse:
        return pb.ModelConfigResponse(config=self._core.repository.find(request.name, request.version).config())

    async def _infer(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        urgency = _urgency(_values(request.parameters)) if request.parameters else _DEFAULT_URGENCY
        caller = caller_of(context)
        rules.limit_tensors(request.inputs, request.outputs)
        wanted = []
        for output in request.outputs:
            wanted.append(output.name)
            if output.parameters:
                asked = _values(output.parameters)
                rules.refuse_extensions("an output", asked.get("shared_memory_region"), asked.get("classification"))
        inputs = await tensor_codec.decode_open(request, caller)
        model, outputs = await self._core.infer(
            request.model_name, request.model_version, inputs, wanted, caller, urgency
        )
        response = pb.ModelInferResponse(model_name=model.name, model_version=model.version, id=request.id)
        await tensor_codec.encode_open(response, outputs, caller)
        return response

    async def _statistics(self, request: pb.ModelStatisticsRequest, context: Context) -> pb.ModelStatisticsResponse:
        return pb.ModelStatisticsResponse(model_stats=self._core.repository.statistics(request.name, request.version))

    async def _index(self, request: pb.RepositoryIndexRequest, context: Context) -> pb.RepositoryIndexResponse:
        return pb.RepositoryIndexResponse(models=self._core.repository.index(request.ready))

    async def _load(self, request: pb.RepositoryModelLoadRequest, context: Context) -> pb.RepositoryModelLoadResponse:
        await self._core.load(request.model_name or request.repository_name, request.parameters)
        return pb.RepositoryModelLoadResponse()

    async def _unload(
        self, request: pb.RepositoryModelUnloadRequest, context: Context
    ) -> pb.RepositoryModelUnloadResponse:
        await self._core.unload(request.model_name or request.repository_name)
        return pb.RepositoryModelUnloadResponse()

    async def _cuda_regions(self, request: object, context: Context) -> pb.CudaSharedMemoryStatusResponse:
        return pb.CudaSharedMemoryStatusResponse()

    async def _unregister_cuda_regions(
        self, request: object, context: Context
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()


def _values(parameters: Mapping[str, pb.InferParameter]) -> dict[str, object]:
    """Only those that mean something here, however many were sent."""
    return {name: value for name in _KNOWN if name in parameters for _, value in parameters[name].ListFields()}


def _urgency(parameters: dict[str, object]) -> Urgency:
    rules.refuse_sequences(*map(parameters.get, _SEQUENCE))
    timeout, priority = parameters.get("timeout", 0), parameters.get("priority", 0)
    if type(timeout) is not int or type(priority) is not int:
        raise Cause.BAD_REQUEST.error("the parameters timeout (in microseconds) and priority must be integers")
    return rules.urgency(timeout, priority)
