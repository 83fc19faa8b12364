"""Remembers how small inference requests are laid out, since most clients describe the same inputs again and again."""

from typing import TypeAlias

import numpy as np

from tensorpier.protocol import inference_pb as pb
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.api.grpc import tensor_codec
from tensorpier_server.api.grpc.message_fields import payload
from tensorpier_server.api.staging import Stage
from tensorpier_server.ipc.arena import SHARED_BYTES
from tensorpier_server.ops.operands import DType
from tensorpier_server.tenants.request_context import RequestContext

_LONGEST_DESCRIPTIONS = 2048
_MOST_LAYOUTS = 1024

_Layout: TypeAlias = list[tuple[str, Shape, DType]]


class CachingDecoder:
    """`tensor_codec.decode_open`, less its checks for inputs whose descriptions and sizes have passed them before.

    It remembers only raw data that needs no check but of its length. Hits show in timing, so each tenant has its own.
    """

    def __init__(self, stage: Stage, max_request: int) -> None:
        self._stage, self._max_request = stage, max_request
        self._layouts: dict[tuple[object, ...], _Layout] = {}

    async def decode(self, request: pb.ModelInferRequest, context: RequestContext) -> list[tuple[str, Array]]:
        if context.reservation.size >= SHARED_BYTES or not (raw := request.raw_input_contents[:]):
            return await tensor_codec.decode_open(request, context, self._stage, self._max_request)
        if context.payloads is not None:
            raw = [bytes(payload(value, context.payloads)) for value in raw]
        described = [tensor.SerializeToString() for tensor in request.inputs]
        key = (context.caller.tenant, *described, *map(len, raw))
        if (layout := self._layouts.get(key)) is not None:
            context.payloads = None
            return [(name, np.ndarray(shape, dtype, raw[at])) for at, (name, shape, dtype) in enumerate(layout)]
        inputs = await tensor_codec.decode_open(request, context, self._stage, self._max_request)
        # Strings and booleans have their values checked as they are read.
        is_plain = all(array.dtype.kind not in "Ob" for _, array in inputs)
        if is_plain and sum(map(len, described)) <= _LONGEST_DESCRIPTIONS:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = [(name, array.shape, array.dtype) for name, array in inputs]
        return inputs
