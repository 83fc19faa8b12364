"""gzip and deflate bodies, in both directions."""

import re
import zlib

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.api import inflating
from tensorpier_server.api.http.exchange import Reply, Request, header
from tensorpier_server.api.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.tenant import Caller

_WINDOW_BITS = {name.encode(): bits for name, bits in inflating.WINDOW_BITS.items()}
_REFUSED = re.compile(rb"q=0(\.0*)?")
# tritonclient will not inflate more than this.
_LARGEST_COMPRESSED_REPLY = 32 * 1024 * 1024
_FASTEST = 1
_SAMPLE_BYTES = 16 * 1024
_WORTHWHILE_RATIO = 0.75


async def inflate(request: Request, limit: int) -> Request:
    encoding = request.headers[b"content-encoding"].decode("latin-1").lower()
    if encoding in ("", "identity"):
        return request
    if encoding not in inflating.WINDOW_BITS:
        raise Cause.BAD_REQUEST.error(f"Content-Encoding {quoted(encoding)} is not supported; use gzip or deflate")
    return request._replace(body=await inflating.inflate(request.body, encoding, limit, request.context.reservation))


def accepts_gzip(accepted: bytes) -> bool:
    return b"gzip" in _encodings_in(accepted)


def _encodings_in(accepted: bytes) -> list[bytes]:
    """Those of ours that an Accept-Encoding header allows."""
    offers = (offer.partition(b";") for offer in accepted.lower().replace(b" ", b"").split(b","))
    return [name for name, _, q in offers if name in _WINDOW_BITS and not _REFUSED.fullmatch(q)]


async def deflate_if_accepted(reply: Reply, accepted: bytes, caller: Caller) -> Reply:
    encoding = next(iter(_encodings_in(accepted)), None)
    size = sum(map(len, reply.parts))
    if encoding is None or size > _LARGEST_COMPRESSED_REPLY:
        return reply
    return await off_loop_if(size > _SAMPLE_BYTES, caller, _deflate, reply, encoding)


def _deflate(reply: Reply, encoding: bytes) -> Reply:
    # Many clients accept gzip unasked, and large tensors of floats cost much time to compress for little gain.
    largest = max(reply.parts, key=len)
    if len(largest) > LOOP_BYTES:
        sample = largest[len(largest) // 2 :][:_SAMPLE_BYTES]
        if len(zlib.compress(sample, _FASTEST)) > _WORTHWHILE_RATIO * len(sample):
            return reply
    body = zlib.compress(b"".join(reply.parts), _FASTEST, _WINDOW_BITS[encoding])
    return Reply(reply.code, reply.headers + header("content-encoding", encoding.decode()), [body])
