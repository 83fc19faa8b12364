"""Remembers how binary inference requests are laid out, since most clients send the same JSON part again and again."""

from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array, Buffer, Shape
from tensorpier_server.api.http import bodies
from tensorpier_server.engine.messages import Inputs
from tensorpier_server.ops.operands import DType
from tensorpier_server.tenants.tenant import Tenant

_LONGEST_JSON = 2048
_MOST_LAYOUTS = 1024


class _Layout(NamedTuple):
    body: bodies.InferRequest
    inputs: list[tuple[str, Shape, DType, slice]]  # each with its part of the binary data


class LayoutCache:
    """Decoded JSON parts, by their text. A hit spares a small request most of its decoding.

    It holds only requests that decoded without error, and whose binary data needs no check but of its length. Hits show
    in timing, so each tenant has its own entries. The bodies that it returns are shared, and must not be changed.
    """

    def __init__(self) -> None:
        self._layouts: dict[tuple[Tenant, bool, bytes, int], _Layout] = {}

    def decode(
        self, tenant: Tenant, open_protocol: bool, json: Buffer, binary: Buffer
    ) -> tuple[bodies.InferRequest, Inputs] | None:
        """What `tensor_codec.decode` would return, or None if this layout is not known."""
        if not binary or len(json) > _LONGEST_JSON:
            return None
        if (layout := self._layouts.get((tenant, open_protocol, bytes(json), len(binary)))) is None:
            return None
        data = memoryview(binary)
        return layout.body, [(name, np.ndarray(shape, dtype, data[part])) for name, shape, dtype, part in layout.inputs]

    def learn(
        self, tenant: Tenant, open_protocol: bool, json: Buffer, body: bodies.InferRequest, inputs: Inputs
    ) -> None:
        """Remember what `tensor_codec.decode` has returned. A request with an id will not come again."""
        if body.id or len(json) > _LONGEST_JSON or len(inputs) < len(body.inputs):
            return
        layout, size = _Layout(body, []), 0
        for tensor, (name, array) in zip(body.inputs, inputs, strict=True):
            if isinstance(array, str) or not _is_plain_binary(tensor, array):
                return
            layout.inputs.append((name, array.shape, array.dtype, slice(size, size := size + array.nbytes)))
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        self._layouts[tenant, open_protocol, bytes(json), size] = layout


def _is_plain_binary(tensor: bodies.Input, array: Array) -> bool:
    """Strings and booleans have their values checked as they are read."""
    is_binary = tensor.parameters is not None and tensor.parameters.binary_data_size is not None
    return is_binary and array.dtype.kind not in "Ob"
