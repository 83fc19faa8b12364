"""Remembers what small inference requests ask for, since most clients send the same one again with other data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.api import rules
from tensorpier_server.api.grpc.message_fields import payload
from tensorpier_server.engine.messages import Inputs, ModelRequest
from tensorpier_server.ipc.arena import SHARED_BYTES
from tensorpier_server.ops.operands import DType
from tensorpier_server.tenants.request_context import RequestContext, RequestExtras

_LONGEST_DESCRIPTION = 2048
_MOST_LAYOUTS = 1024


class _Layout(NamedTuple):
    model: str
    version: str
    inputs: list[tuple[str, Shape, DType]]
    outputs: Sequence[str]
    timeout: int
    priority: int
    extras: RequestExtras | None  # without an id


class LayoutCache:
    """Decodes a request without checks, if one that differed only in its id and its raw data has passed them.

    It remembers only raw data that needs no check but of its length. Hits show in timing, so each tenant has its own.
    """

    def __init__(self) -> None:
        self._layouts: dict[tuple[object, ...], _Layout] = {}

    def recall(self, request: pb.ModelInferRequest, context: RequestContext) -> ModelRequest | None:
        if context.reservation.size >= SHARED_BYTES or not (given := request.raw_input_contents[:]):
            return None
        raw = given if context.payloads is None else [bytes(payload(value, context.payloads)) for value in given]
        if (layout := self._layouts.get((context.caller.tenant, _description(request), *map(len, raw)))) is None:
            request.raw_input_contents.extend(given)
            return None
        model, version, described, outputs, timeout, priority, context.extras = layout
        context.payloads = None
        if timeout or priority:
            rules.set_schedule(context, timeout, priority)
        inputs: Inputs = [
            (name, np.ndarray(shape, dtype, raw[at])) for at, (name, shape, dtype) in enumerate(described)
        ]
        return ModelRequest(model, version, inputs, outputs)

    def learn(
        self,
        request: pb.ModelInferRequest,
        inputs: list[tuple[str, Array]],
        schedule: tuple[int, int],
        context: RequestContext,
    ) -> None:
        """Remember a request that uses no extension, with its decoded inputs and its timeout and priority."""
        if context.reservation.size >= SHARED_BYTES or not request.raw_input_contents:
            return
        # Strings and booleans have their values checked as they are read.
        is_plain = all(array.dtype.kind not in "Ob" for _, array in inputs)
        if is_plain and len(description := _description(request)) <= _LONGEST_DESCRIPTION:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            described = [(name, array.shape, array.dtype) for name, array in inputs]
            outputs = tuple(output.name for output in request.outputs)
            key = (context.caller.tenant, description, *(array.nbytes for _, array in inputs))
            model = request.model_name, request.model_version
            self._layouts[key] = _Layout(*model, described, outputs, *schedule, context.extras)


def _description(request: pb.ModelInferRequest) -> bytes:
    """The request's bytes without its id and its raw data. The data is taken out of it."""
    request.ClearField("raw_input_contents")
    if not (request_id := request.id):
        return request.SerializeToString()
    request.id = ""
    description = request.SerializeToString()
    request.id = request_id
    return description
