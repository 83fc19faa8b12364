"""The reply of `/v1/.../stream`: a frame for each response, with its tensors as binary data.

A frame is the length of its JSON, that JSON, and then its outputs' bytes. The last is `final`, or holds an error.
"""

from collections.abc import AsyncGenerator, Awaitable, Sequence

import msgspec

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.headers import FRAME_LENGTH_BYTES
from tensorpier.protocol.tensors import Buffer
from tensorpier_server.api import rules
from tensorpier_server.api.detached import detach
from tensorpier_server.api.http import bodies
from tensorpier_server.api.http.exchange import Reply, Request, error_body
from tensorpier_server.api.http.running_replies import Item, running_reply
from tensorpier_server.engine.engine import Engine
from tensorpier_server.engine.messages import ModelRequest


def stream_frames(engine: Engine, decoded: ModelRequest, request: Request) -> Awaitable[Reply]:
    context = request.context

    async def frames() -> AsyncGenerator[Item, None]:
        with engine.stream(decoded, context) as responses:
            async for response in responses:
                message, parts = await detach(response, context)
                outputs = [
                    bodies.Output(each.name, each.datatype, tuple(each.shape), None, bodies.BinarySize(each.size))
                    for each in message.outputs
                ]
                if response.final:  # the client may hang up as soon as it has this
                    request.scope.end()
                yield _frame({"outputs": outputs, "parameters": rules.timing(response), "final": response.final}, parts)

    def failed(error: OdlaError) -> Item:
        return _frame({**error_body(error), "http_code": error.cause.http_code, "request_id": context.id}, [])

    return running_reply(request, "application/octet-stream", frames(), failed)


def _frame(document: object, parts: Sequence[Buffer]) -> Item:
    text = msgspec.json.encode(document)
    return [len(text).to_bytes(FRAME_LENGTH_BYTES, "little"), text, *parts]
