"""gzip and deflate bodies, in both directions."""

import functools
import re
import zlib
from collections.abc import AsyncIterator

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api import inflating
from tensorpier_server.api.http.exchange import Reply, Request, gather, header
from tensorpier_server.tenants.offloading import LOOP_BYTES, off_loop_if
from tensorpier_server.tenants.request_context import RequestContext

# tritonclient will not inflate more than this.
LARGEST_COMPRESSED_REPLY = 32 * 1024 * 1024
_REFUSED = re.compile(r"q=0(\.0*)?")
_LONGEST_OFFER = 256
_FASTEST = 1
_SAMPLE_BYTES = 16 * 1024
_WORTHWHILE_RATIO = 0.75
_STEP_BYTES = 256 * 1024


async def inflate(request: Request, limit: int) -> None:
    encoding = request.head.headers.get(b"content-encoding", b"").decode("latin-1").lower()
    if encoding in ("", "identity") or not request.body:
        return
    if encoding not in inflating.WINDOW_BITS:
        raise Cause.BAD_REQUEST.error(f"Content-Encoding {quoted(encoding)} is not supported; use gzip or deflate")
    request.body = await inflating.inflate(request.body, encoding, limit, request.context.reservation)


def accepted_encoding(request: Request) -> str | None:
    accepted = request.head.headers.get(b"accept-encoding")
    return next(iter(_encodings_in(accepted[:_LONGEST_OFFER])), None) if accepted else None


def accepts_gzip(accepted: bytes) -> bool:
    return "gzip" in _encodings_in(accepted[:_LONGEST_OFFER])


async def deflate(reply: Reply, encoding: str, context: RequestContext) -> Reply:
    """The reply compressed, unless it is too large or would gain little."""
    if reply.size is None or reply.size > LARGEST_COMPRESSED_REPLY:
        return reply
    headers, bits = reply.headers + header("content-encoding", encoding), inflating.WINDOW_BITS[encoding]
    if reply.size <= _SAMPLE_BYTES and reply.rest is None:
        body = zlib.compress(b"".join(reply.parts), _FASTEST, bits)
        return Reply(reply.code, headers, [body], len(body))
    # Many clients accept gzip unasked, and large tensors of floats cost much time to compress for little gain.
    if len(largest := max(reply.parts, key=len, default=b"")) > LOOP_BYTES:
        sample = largest[len(largest) // 2 :][:_SAMPLE_BYTES]
        if len(zlib.compress(sample, _FASTEST)) > _WORTHWHILE_RATIO * len(sample):
            return reply

    async def compressed() -> AsyncIterator[Buffer]:
        compressor = zlib.compressobj(_FASTEST, wbits=bits)
        async for part in reply.pieces():
            for start in range(0, len(part), _STEP_BYTES):
                yield await off_loop_if(
                    True, context.caller, compressor.compress, memoryview(part)[start:][:_STEP_BYTES]
                )
        yield compressor.flush()

    parts, is_whole = await gather(rest := compressed(), context.reservation)
    if is_whole:
        return Reply(reply.code, headers, parts, sum(map(len, parts)))
    return Reply(reply.code, headers, parts, None, rest)


@functools.lru_cache(64)
def _encodings_in(accepted: bytes) -> list[str]:
    """Those of ours that an Accept-Encoding header allows."""
    offers = (offer.partition(";") for offer in accepted.decode("latin-1").lower().replace(" ", "").split(","))
    return [name for name, _, q in offers if name in inflating.WINDOW_BITS and not _REFUSED.fullmatch(q)]
