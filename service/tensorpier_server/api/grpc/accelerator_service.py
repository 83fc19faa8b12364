"""`tensorpier.v1.Accelerator`: every element type, ops, resident tensors, uploads, usage and devices."""

from tensorpier.protocol import accelerator_pb as pb
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_INLINE_BYTES
from tensorpier_server.api import rules, tensor_calls
from tensorpier_server.api.detached import detach
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Call, Method
from tensorpier_server.api.grpc.listings import Listings
from tensorpier_server.api.grpc.replies import SerializedReply, chunk_messages, tensors_reply
from tensorpier_server.api.local.passes import LocalPasses
from tensorpier_server.api.staging import on_heap
from tensorpier_server.api.tensor_calls import TensorCalls, op_call_in
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.messages import Response
from tensorpier_server.registry.upload_files import MAX_FILES, File
from tensorpier_server.spec.tensors import size_of
from tensorpier_server.tenants.request_context import RequestContext

SERVICE = pb.DESCRIPTOR.services_by_name["Accelerator"]


class AcceleratorService:
    """The service's unary methods."""

    def __init__(self, calls: TensorCalls, admin: Admin, passes: LocalPasses) -> None:
        self._calls, self._engine, self._admin = calls, calls.engine, admin
        self._passes = passes

    def methods(self) -> dict[str, Method]:
        return {
            "Status": self._status,
            "Infer": self._run,
            "Call": self._call,
            "Stream": self._stream,
            "RunOp": self._run,
            "OpShapes": self._op_shapes,
            "OpDtypes": self._op_dtypes,
            "PutTensors": self._run,
            "ReadTensor": self._run,
            "FreeTensor": self._free,
            "RenewTensors": self._renew,
            "OfferLocal": self._offer_local,
            "CreateComputation": self._create_computation,
            "FreeComputation": self._free_computation,
            "BeginUpload": self._begin_upload,
            "WriteUpload": self._write_upload,
            "FinishUpload": self._finish_upload,
            "CancelUpload": self._cancel_upload,
            "PinModel": self._pin,
            "UnpinModel": self._unpin,
            **Listings(self._admin).accelerator_methods(),
        }

    async def _status(self, request: object, call: Call, context: RequestContext) -> pb.StatusResponse:
        return pb.StatusResponse(**await self._admin.status())

    async def _run(self, request: tensor_calls.Request, call: Call, context: RequestContext) -> SerializedReply:
        return await tensors_reply(await self._calls.run_inline(request, context), context)

    async def _call(self, request: pb.TensorCall, call: Call, context: RequestContext) -> SerializedReply:
        """It is served as unary, which sends the last message and the status together. Any others are written first."""
        response = await self._calls.run_inline(tensor_calls.request_in(request, context), context)
        return await _write_all_but_last(response, call, context)

    async def _stream(self, request: pb.InferRequest, call: Call, context: RequestContext) -> SerializedReply:
        """Served as `_call` is."""
        context.model = request.model_name
        if request.keep:
            raise Cause.BAD_REQUEST.error("a stream cannot keep its outputs")
        decoded = tensor_calls.model_request(request, await self._calls.decode(request, context), context)
        with self._engine.stream(decoded, context) as responses:
            while not (response := await anext(responses)).final:
                await call.write((await _write_all_but_last(response, call, context)).wire)
        return await _write_all_but_last(response, call, context)

    async def _offer_local(
        self, request: pb.OfferLocalRequest, call: Call, context: RequestContext
    ) -> pb.OfferLocalResponse:
        return pb.OfferLocalResponse(**self._passes.offer(context.caller, call.authorization, request.host))

    async def _op_shapes(self, request: pb.OpRequest, call: Call, context: RequestContext) -> pb.OpShapesResponse:
        rules.limit_tensors(request.inputs)
        given = [tensor.shape[:] for tensor in request.inputs]
        shapes = await self._engine.op_shapes(op_call_in(request), given, context)
        return pb.OpShapesResponse(shapes=[{"dims": shape} for shape in shapes])

    async def _op_dtypes(self, request: pb.OpRequest, call: Call, context: RequestContext) -> pb.OpDtypesResponse:
        rules.limit_tensors(request.inputs)
        given = [tensor.datatype for tensor in request.inputs]
        return pb.OpDtypesResponse(datatypes=await self._engine.op_datatypes(op_call_in(request), given, context))

    async def _free(self, request: pb.ById, call: Call, context: RequestContext) -> pb.Done:
        await self._engine.free_tensor(context.caller.tenant, request.id)
        return pb.Done()

    async def _renew(
        self, request: pb.RenewTensorsRequest, call: Call, context: RequestContext
    ) -> pb.RenewTensorsResponse:
        return pb.RenewTensorsResponse(**await self._engine.renew(context.caller.tenant, request.ids[:]))

    async def _create_computation(
        self, request: pb.CreateComputationRequest, call: Call, context: RequestContext
    ) -> pb.CreateComputationResponse:
        constants = await tensor_codec.decode(request.constants, context, on_heap, self._engine.max_request)
        created = await self._engine.create_computation(request.computation_json.encode(), constants, context)
        return pb.CreateComputationResponse(**created)

    async def _free_computation(self, request: pb.ById, call: Call, context: RequestContext) -> pb.Done:
        await self._engine.free_computation(context.caller.tenant, request.id)
        return pb.Done()

    async def _begin_upload(
        self, request: pb.BeginUploadRequest, call: Call, context: RequestContext
    ) -> pb.BeginUploadResponse:
        files = [File(file.path, file.size) for file in request.files[: MAX_FILES + 1]]
        return pb.BeginUploadResponse(**await self._admin.begin_upload(context.caller.tenant, request.name, files))

    async def _write_upload(self, request: pb.WriteUploadRequest, call: Call, context: RequestContext) -> pb.Done:
        await self._admin.write_upload(context.caller.tenant, request.id, request.file, request.offset, request.data)
        return pb.Done()

    async def _finish_upload(self, request: pb.ById, call: Call, context: RequestContext) -> pb.Done:
        await self._admin.finish_upload(context.caller.tenant, request.id)
        return pb.Done()

    async def _cancel_upload(self, request: pb.ById, call: Call, context: RequestContext) -> pb.Done:
        await self._admin.cancel_upload(context.caller.tenant, request.id)
        return pb.Done()

    async def _pin(self, request: pb.PinModelRequest, call: Call, context: RequestContext) -> pb.Done:
        await self._admin.pin(context.caller.tenant, request.model_name, request.model_version)
        return pb.Done()

    async def _unpin(self, request: pb.UnpinModelRequest, call: Call, context: RequestContext) -> pb.Done:
        await self._admin.unpin(context.caller.tenant, request.model_name)
        return pb.Done()


async def _write_all_but_last(response: Response, call: Call, context: RequestContext) -> SerializedReply:
    """The last of a response's messages, once the others have been written. A small response has only one."""
    if response.kept_as is not None or size_of(response.outputs) <= MAX_INLINE_BYTES:
        return await tensors_reply(response, context, pb.TransferResponse.TENSORS_FIELD_NUMBER)
    head, parts = await detach(response, context)
    message = pb.TransferResponse(tensors=head).SerializeToString()
    for following in chunk_messages(pb.TransferResponse.CHUNK_FIELD_NUMBER, parts):
        await call.write(message)
        message = following
    return SerializedReply(message)
