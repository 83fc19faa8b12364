"""An op's params as they come off the wire."""

import itertools
from typing import Any

import msgspec

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.op_call import OpCall

_MAX_PARAMS_BYTES = 64 * 1024
_MAX_PARAMS_DEPTH = 16  # pickle gives up on nesting that the JSON parser still takes
_NAMED_PARAMS = msgspec.json.Decoder(dict[str, object] | None)


def op_call(op: str, params: bytes, struct: bytes | None) -> OpCall:
    for what, size in (("params are", len(params)), ("param struct is", len(struct or b""))):
        if size > _MAX_PARAMS_BYTES:
            raise Cause.TOO_LARGE.error(f"the {what} {size} bytes, over the limit of {_MAX_PARAMS_BYTES}")
    try:
        named = _NAMED_PARAMS.decode(params or b"null") or {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as failure:
        raise Cause.BAD_REQUEST.error(f"the params must be a JSON object: {failure}") from None
    if params.count(b"[") + params.count(b"{") > _MAX_PARAMS_DEPTH and _deeper_than(named, _MAX_PARAMS_DEPTH):
        raise Cause.BAD_REQUEST.error(f"the params are nested more than {_MAX_PARAMS_DEPTH} levels deep")
    return OpCall(op, named, struct)


def _deeper_than(named: dict[str, object], levels: int) -> bool:
    nested: list[Any] = [named]
    for _ in range(levels):
        items = itertools.chain.from_iterable([each.values() if type(each) is dict else each for each in nested])
        nested = [item for item in items if type(item) is list or type(item) is dict]
    return bool(nested)
