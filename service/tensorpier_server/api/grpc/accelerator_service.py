"""`tensorpier.v1.Accelerator`: every element type, ops, resident tensors, uploads, usage and devices."""

import json

from tensorpier.protocol import accelerator_pb as pb
from tensorpier_server.api import op_queries, rules, tensor_calls
from tensorpier_server.api.devices import list_devices
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Context, Method, sender_of
from tensorpier_server.api.tensor_calls import op_asked
from tensorpier_server.engine.core import Core
from tensorpier_server.registry.upload_files import MAX_FILES, File
from tensorpier_server.telemetry.overview import overview
from tensorpier_server.tenants.in_flight import ByteReservation

SERVICE = pb.DESCRIPTOR.services_by_name["Accelerator"]


class AcceleratorService:
    def __init__(self, core: Core) -> None:
        self._core = core

    def methods(self) -> dict[str, Method]:
        return {
            "Status": self._status,
            "ListDevices": self._list_devices,
            "Infer": self._carry,
            "ListOps": self._list_ops,
            "RunOp": self._carry,
            "OpShapes": self._op_shapes,
            "OpDtypes": self._op_dtypes,
            "PutTensors": self._carry,
            "ReadTensor": self._carry,
            "FreeTensor": self._free,
            "RenewTensors": self._renew,
            "OfferLocal": self._offer_local,
            "CreateComputation": self._create_computation,
            "FreeComputation": self._free_computation,
            "BeginUpload": self._begin_upload,
            "WriteUpload": self._write_upload,
            "FinishUpload": self._finish_upload,
            "CancelUpload": self._cancel_upload,
            "Usage": self._usage,
            "Overview": self._overview,
        }

    async def _status(self, request: object, context: Context, reservation: ByteReservation) -> pb.StatusResponse:
        return pb.StatusResponse(**self._core.status())

    async def _list_devices(
        self, request: object, context: Context, reservation: ByteReservation
    ) -> pb.ListDevicesResponse:
        return pb.ListDevicesResponse(**await list_devices(self._core, reservation.caller.tenant))

    async def _carry(
        self, request: tensor_calls.Request, context: Context, reservation: ByteReservation
    ) -> pb.TensorsResponse:
        return await tensor_calls.answer_inline(self._core, request, reservation)

    async def _offer_local(
        self, request: pb.OfferLocalRequest, context: Context, reservation: ByteReservation
    ) -> pb.OfferLocalResponse:
        return pb.OfferLocalResponse(
            **self._core.local_passes.offer(reservation.caller, sender_of(context)[0], request.host)
        )

    async def _list_ops(self, request: object, context: Context, reservation: ByteReservation) -> pb.ListOpsResponse:
        ops = [{"name": op.name, "schema_json": json.dumps(op.schema())} for op in self._core.ops]
        return pb.ListOpsResponse(ops=ops)

    async def _op_shapes(
        self, request: pb.OpRequest, context: Context, reservation: ByteReservation
    ) -> pb.OpShapesResponse:
        given = [tensor.shape[:] for tensor in request.inputs]
        shapes = await op_queries.shapes(self._core, op_asked(request), given, reservation.caller)
        return pb.OpShapesResponse(shapes=[{"dims": shape} for shape in shapes])

    async def _op_dtypes(
        self, request: pb.OpRequest, context: Context, reservation: ByteReservation
    ) -> pb.OpDtypesResponse:
        given = [tensor.datatype for tensor in request.inputs]
        return pb.OpDtypesResponse(
            datatypes=await op_queries.datatypes(self._core, op_asked(request), given, reservation.caller)
        )

    async def _free(self, request: pb.ById, context: Context, reservation: ByteReservation) -> pb.Done:
        self._core.residents.free(reservation.caller.tenant, request.id)
        return pb.Done()

    async def _renew(
        self, request: pb.RenewTensorsRequest, context: Context, reservation: ByteReservation
    ) -> pb.RenewTensorsResponse:
        return pb.RenewTensorsResponse(**rules.renew(self._core, reservation.caller.tenant, request.ids))

    async def _create_computation(
        self, request: pb.CreateComputationRequest, context: Context, reservation: ByteReservation
    ) -> pb.CreateComputationResponse:
        constants = await tensor_codec.decode(request.constants, reservation.caller)
        created = await self._core.computations.create(reservation.caller, request.computation_json.encode(), constants)
        return pb.CreateComputationResponse(**created)

    async def _free_computation(self, request: pb.ById, context: Context, reservation: ByteReservation) -> pb.Done:
        self._core.computations.free(reservation.caller.tenant, request.id)
        return pb.Done()

    async def _begin_upload(
        self, request: pb.BeginUploadRequest, context: Context, reservation: ByteReservation
    ) -> pb.BeginUploadResponse:
        files = [File(file.path, file.size) for file in request.files[: MAX_FILES + 1]]
        return pb.BeginUploadResponse(**rules.begin_upload(self._core, reservation.caller.tenant, request.name, files))

    async def _write_upload(
        self, request: pb.WriteUploadRequest, context: Context, reservation: ByteReservation
    ) -> pb.Done:
        await self._core.models.uploads.write(
            reservation.caller.tenant, request.id, request.file, request.offset, request.data
        )
        return pb.Done()

    async def _finish_upload(self, request: pb.ById, context: Context, reservation: ByteReservation) -> pb.Done:
        await self._core.finish_upload(reservation.caller.tenant, request.id)
        return pb.Done()

    async def _cancel_upload(self, request: pb.ById, context: Context, reservation: ByteReservation) -> pb.Done:
        await self._core.models.uploads.cancel(reservation.caller.tenant, request.id)
        return pb.Done()

    async def _usage(self, request: object, context: Context, reservation: ByteReservation) -> pb.UsageResponse:
        return pb.UsageResponse(tenants=self._core.usage(reservation.caller.tenant))

    async def _overview(self, request: object, context: Context, reservation: ByteReservation) -> pb.OverviewResponse:
        return pb.OverviewResponse(overview_json=json.dumps(overview(self._core, reservation.caller.tenant)))
