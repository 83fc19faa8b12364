"""Ops' schemas, and the shapes and datatypes of their results."""

from fastapi import FastAPI, Request, Response
from typing_extensions import TypedDict

from tensorpier.protocol.documents import OpSchema
from tensorpier_server.api import rules
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.documents import Document, json_response
from tensorpier_server.api.http.control.requests import body_of, context_of
from tensorpier_server.api.listings import OpListing
from tensorpier_server.common.json_text import encode_list
from tensorpier_server.engine.admin import Admin
from tensorpier_server.engine.engine import Engine
from tensorpier_server.registry.ops.calls import op_call


class OpShapes(TypedDict):
    """The shapes of an op's outputs."""

    shapes: list[tuple[int, ...]]


class OpDtypes(TypedDict):
    """The datatypes of an op's outputs."""

    datatypes: list[str]


def add_op_routes(app: FastAPI, engine: Engine, admin: Admin) -> None:
    listing = OpListing(admin, lambda schemas: Document(encode_list(schemas)))

    @app.get("/v1/ops", tags=["ops"], response_model=list[OpSchema])
    async def list_ops(request: Request) -> Response:
        return await (await listing.get()).respond(request)

    @app.get("/v1/ops/{op}", tags=["ops"], response_model=OpSchema)
    async def op_schema(op: str) -> Response:
        return json_response(await admin.op_schema(op))

    @app.post("/v1/ops/{op}/shapes", tags=["ops"])
    async def op_shapes(op: str, request: Request) -> OpShapes:
        """The output shapes for these input shapes, or their upper bound where they depend on values."""
        body = await body_of(request, bodies.OpShapesRequest)
        call = op_call(op, bytes(body.params), body.param_struct)
        rules.limit_tensors(body.shapes)
        return {"shapes": await engine.op_shapes(call, body.shapes, context_of(request))}

    @app.post("/v1/ops/{op}/dtypes", tags=["ops"])
    async def op_dtypes(op: str, request: Request) -> OpDtypes:
        body = await body_of(request, bodies.OpDtypesRequest)
        call = op_call(op, bytes(body.params), body.param_struct)
        rules.limit_tensors(body.datatypes)
        return {"datatypes": await engine.op_datatypes(call, body.datatypes, context_of(request))}
