"""Ops' schemas, and the shapes and datatypes of their results."""

from fastapi import FastAPI, Request
from typing_extensions import TypedDict

from tensorpier.protocol.documents import (
    OpSchema,
)
from tensorpier_server.api import op_queries
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.control.requests import body_of, caller_of
from tensorpier_server.engine.core import Core
from tensorpier_server.registry.ops.calls import op_call


class OpShapes(TypedDict):
    shapes: list[tuple[int, ...]]


class OpDtypes(TypedDict):
    datatypes: list[str]


def add_op_routes(app: FastAPI, core: Core) -> None:
    @app.get("/v1/ops", tags=["ops"])
    async def list_ops() -> list[OpSchema]:
        return [op.schema() for op in core.ops]

    @app.get("/v1/ops/{op}", tags=["ops"])
    async def op_schema(op: str) -> OpSchema:
        return core.ops.find(op).schema()

    @app.post("/v1/ops/{op}/shapes", tags=["ops"])
    async def op_shapes(op: str, request: Request) -> OpShapes:
        """The output shapes for these input shapes, or their upper bound where they depend on values."""
        body = await body_of(request, bodies.OpShapesRequest)
        asked = op_call(op, bytes(body.params), body.param_struct)
        return {"shapes": await op_queries.shapes(core, asked, body.shapes, caller_of(request))}

    @app.post("/v1/ops/{op}/dtypes", tags=["ops"])
    async def op_dtypes(op: str, request: Request) -> OpDtypes:
        body = await body_of(request, bodies.OpDtypesRequest)
        asked = op_call(op, bytes(body.params), body.param_struct)
        return {"datatypes": await op_queries.datatypes(core, asked, body.datatypes, caller_of(request))}
