"""`tensorpier.v1.Accelerator`: every element type, and ops."""

import json

from tensorpier.protocol import accelerator_pb as pb
from tensorpier_server.api import op_queries, rules
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.calls import Context, Method, caller_of
from tensorpier_server.core import Core
from tensorpier_server.targets import Urgency

SERVICE = pb.DESCRIPTOR.services_by_name["Accelerator"]


class AcceleratorService:
    def __init__(self, core: Core) -> None:
        self._core = core

    def methods(self) -> dict[str, Method]:
        return {
            "Status": self._status,
            "Infer": self._infer,
            "ListOps": self._list_ops,
            "RunOp": self._run_op,
            "OpShapes": self._op_shapes,
            "OpDtypes": self._op_dtypes,
        }

    async def _status(self, request: object, context: Context) -> pb.StatusResponse:
        return pb.StatusResponse(**self._core.status())

    async def _infer(self, request: pb.InferRequest, context: Context) -> pb.TensorsResponse:
        caller = caller_of(context)
        rules.limit_tensors(request.outputs)
        inputs = await tensor_codec.decode(request.inputs, caller)
        urgency = Urgency(priority=request.priority)
        _, outputs = await self._core.infer(
            request.model_name, request.model_version, inputs, request.outputs[:], caller, urgency
        )
        return await tensor_codec.encode(outputs, caller)

    async def _list_ops(self, request: object, context: Context) -> pb.ListOpsResponse:
        ops = [{"name": op.name, "schema_json": json.dumps(op.schema())} for op in self._core.ops]
        return pb.ListOpsResponse(ops=ops)

    async def _run_op(self, request: pb.OpRequest, context: Context) -> pb.TensorsResponse:
        caller = caller_of(context)
        inputs = [array for _, array in await tensor_codec.decode(request.inputs, caller)]
        named, struct = _params(request)
        params = op_queries.parse_named_params(named)
        urgency = Urgency(priority=request.priority)
        outputs = await self._core.run_op(request.op, inputs, params, struct, caller, urgency)
        return await tensor_codec.encode(outputs, caller)

    async def _op_shapes(self, request: pb.OpRequest, context: Context) -> pb.OpShapesResponse:
        given = [tensor.shape[:] for tensor in request.inputs]
        shapes = op_queries.shapes(self._core.ops.find(request.op), given, *_params(request))
        return pb.OpShapesResponse(shapes=[{"dims": shape} for shape in shapes])

    async def _op_dtypes(self, request: pb.OpRequest, context: Context) -> pb.OpDtypesResponse:
        given = [tensor.datatype for tensor in request.inputs]
        return pb.OpDtypesResponse(
            datatypes=op_queries.datatypes(self._core.ops.find(request.op), given, *_params(request))
        )


def _params(request: pb.OpRequest) -> tuple[bytes, bytes | None]:
    return request.params_json.encode(), request.param_struct if request.HasField("param_struct") else None
