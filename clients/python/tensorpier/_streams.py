"""A request with any number of responses, read by blocking or by awaiting."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from typing import Any, NamedTuple

from tensorpier._calls import AsyncTransport, ResponseReader, Transport
from tensorpier._correlation import call_headers, not_retried, with_request_id
from tensorpier._results import Outputs
from tensorpier._retries import Attempts
from tensorpier.protocol.errors import OdlaError


class Stream(NamedTuple):
    """A request that is ready to be sent. It is tried again only until its first response."""

    request: Any
    new_reader: Callable[[], ResponseReader]
    attempts: Attempts
    is_timed: bool  # the deadline of its attempts is for all of its responses too

    def read(self, transport: Transport) -> Generator[Outputs[Any], None, None]:
        while True:
            reader, has_responded, timeout, headers = self.new_reader(), False, self._time_left(), call_headers()
            try:
                with closing(transport.stream(self.request, headers, timeout, None)) as pieces:
                    for piece in pieces:
                        for outputs in reader.feed(piece):
                            has_responded = True
                            yield outputs
                return reader.require_ended()
            except OdlaError as error:
                time.sleep(self._pause_after(with_request_id(error, headers), has_responded))

    async def read_async(self, transport: AsyncTransport) -> AsyncGenerator[Outputs[Any], None]:
        while True:
            reader, has_responded, timeout, headers = self.new_reader(), False, self._time_left(), call_headers()
            try:
                async with aclosing(transport.stream(self.request, headers, timeout)) as pieces:
                    async for piece in pieces:
                        for outputs in reader.feed(piece):
                            has_responded = True
                            yield outputs
                reader.require_ended()
                return
            except OdlaError as error:
                await asyncio.sleep(self._pause_after(with_request_id(error, headers), has_responded))

    def _time_left(self) -> float | None:
        return self.attempts.time_left() if self.is_timed else None

    def _pause_after(self, error: OdlaError, has_responded: bool) -> float:
        if not has_responded:
            return self.attempts.pause_after(error)
        if error.retryable:
            raise not_retried(f"the stream broke off after some of its responses: {error}", error) from error
        raise error
