"""An op's params as they come off the wire."""

import msgspec

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall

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
