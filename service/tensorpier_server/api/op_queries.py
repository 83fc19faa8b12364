"""An op's params as they come off the wire, and the questions about its outputs."""

from collections.abc import Sequence

import msgspec

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall, checked_shapes
from tensorpier.protocol.tensors import Shape
from tensorpier_server.api import rules
from tensorpier_server.core import Core
from tensorpier_server.tenants.tenant import Caller

_MAX_PARAMS_BYTES = 64 * 1024
_NAMED_PARAMS = msgspec.json.Decoder(dict[str, object] | None)


def op_call(op: str, params: bytes, struct: bytes | None) -> OpCall:
    for what, size in (("params are", len(params)), ("param struct is", len(struct or b""))):
        if size > _MAX_PARAMS_BYTES:
            raise Cause.TOO_LARGE.error(f"the {what} {size} bytes, over the limit of {_MAX_PARAMS_BYTES}")
    try:
        return OpCall(op, _NAMED_PARAMS.decode(params or b"null") or {}, struct)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"the params must be a JSON object: {failure}") from None


async def shapes(core: Core, asked: OpCall, given: Sequence[Sequence[int]], caller: Caller) -> list[Shape]:
    rules.limit_tensors(given)
    return await core.running.op_shapes(asked, checked_shapes(given), caller)


async def datatypes(core: Core, asked: OpCall, given: Sequence[str], caller: Caller) -> list[str]:
    rules.limit_tensors(given)
    dtypes = await core.running.op_dtypes(asked, [ElementType.named(datatype).dtype for datatype in given], caller)
    return [ElementType.of(dtype).name for dtype in dtypes]
