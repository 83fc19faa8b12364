"""An op's params as they come off the wire, and the questions about an op that need no worker."""

from collections.abc import Sequence

import msgspec

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape, element_count
from tensorpier_server.api import rules
from tensorpier_server.ops.op import Op

_MAX_PARAMS_BYTES = 64 * 1024
_NAMED_PARAMS = msgspec.json.Decoder(dict[str, object] | None)


def parse_named_params(text: bytes) -> dict[str, object]:
    if len(text) > _MAX_PARAMS_BYTES:
        raise Cause.TOO_LARGE.error(f"the params are {len(text)} bytes, over the limit of {_MAX_PARAMS_BYTES}")
    try:
        return _NAMED_PARAMS.decode(text or b"null") or {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"the params must be a JSON object: {failure}") from None


def shapes(op: Op, given: Sequence[Sequence[int]], params: bytes, struct: bytes | None) -> list[Shape]:
    rules.limit_tensors(given)
    for position, shape in enumerate(given):
        element_count(rules.input_label("", position), shape)
    return op.reshape([tuple(shape) for shape in given], op.parse_params(parse_named_params(params), struct))


def datatypes(op: Op, given: Sequence[str], params: bytes, struct: bytes | None) -> list[str]:
    rules.limit_tensors(given)
    dtypes = [ElementType.named(datatype).dtype for datatype in given]
    parsed = op.parse_params(parse_named_params(params), struct)
    return [ElementType.of(dtype).name for dtype in op.dtype(dtypes, parsed)]
