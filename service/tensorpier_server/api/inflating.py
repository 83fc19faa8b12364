"""Compressed requests, from either protocol. They inflate a step at a time, and each step counts as in flight."""

import io
import zlib

from tensorpier.protocol.errors import Cause
from tensorpier_server.api import rules
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.offloading import off_loop_if

WINDOW_BITS = {"gzip": 31, "deflate": 15}
_STEP_BYTES = 1024 * 1024


async def inflate(packed: bytes, encoding: str, limit: int, reservation: ByteReservation) -> bytes:
    inflater, inflated, position = zlib.decompressobj(WINDOW_BITS[encoding]), io.BytesIO(), 0
    while not inflater.eof:
        given = memoryview(packed)[position : position + _STEP_BYTES]
        room = min(_STEP_BYTES, limit + 1 - inflated.tell())
        try:
            piece = await off_loop_if(True, reservation.caller, inflater.decompress, given, room)
        except zlib.error as failure:
            raise Cause.BAD_REQUEST.error(f"the request is not valid {encoding!r} data: {failure}") from None
        if not (given or piece):
            break
        position += len(given) - len(inflater.unused_data or inflater.unconsumed_tail)
        if inflated.tell() + len(piece) > limit:
            raise rules.request_too_large(f"{len(packed)} bytes compressed and inflates to at least {limit + 1}", limit)
        reservation.grow(len(piece))
        inflated.write(piece)
    if not inflater.eof or position < len(packed):
        raise Cause.BAD_REQUEST.error(f"the request is not one whole {encoding!r} stream")
    return inflated.getvalue()
