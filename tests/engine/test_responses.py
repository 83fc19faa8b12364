"""The stream of a request's responses."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaError, OdlaStatus
from tensorpier.protocol.errors import Cause
from tensorpier_server.engine.messages import Response
from tensorpier_server.engine.responses import ResponseStream
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight
from tests.scheduler.simulation import caller

MIB = 2**20


class Emitter:
    """Sends a numbered response of 128 KiB after each pause, and then a last one or a failure."""

    def __init__(self, pauses, fails=False, max_unread=64 * MIB, waits=True):
        self.pauses, self.fails, self.sent = pauses, fails, 0
        self.waits = waits
        self.in_flight = BytesInFlight(64 * MIB)
        self.stream = ResponseStream(self.run, ByteReservation(self.in_flight, caller("a"), 0), max_unread)

    async def run(self, on_earlier):
        for number, pause in enumerate(self.pauses):
            await ticks(pause)
            room = on_earlier(Response({"y": np.full(MIB // 64, number)}, final=False))
            self.sent += 1
            if room is not None and self.waits:
                await room
        if self.fails:
            raise Cause.LIBRARY_FAILED.error("the model failed")
        return Response({"y": np.array([-1])})


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(0, 4), st.booleans())
def test_responses_come_in_order_and_before_a_failure(pauses, readers_pause, fails):
    async def read():
        emitter, seen = Emitter(pauses, fails), []
        try:
            with emitter.stream as responses:
                async for response in responses:
                    seen.append((response.outputs["y"][0], response.final))
                    await ticks(readers_pause)
        except OdlaError as failure:
            seen.append(str(failure))
        assert emitter.in_flight.total == 0
        return seen

    earlier = [(number, False) for number in range(len(pauses))]
    assert asyncio.run(read()) == [*earlier, "the model failed" if fails else (-1, True)]


def test_leaving_the_stream_cancels_the_request():
    async def read_one():
        emitter = Emitter([5] * 10)
        with emitter.stream as responses:
            await anext(responses)
        await ticks(100)
        return emitter.sent

    assert asyncio.run(read_one()) == 1


def test_a_sender_waits_for_its_reader_and_unread_responses_count_as_in_flight():
    async def read_late():
        emitter = Emitter([0] * 100, max_unread=MIB // 4)
        await ticks(300)
        assert MIB // 2 < emitter.in_flight.total < 2 * MIB
        with emitter.stream as responses:
            return [response.outputs["y"][0] async for response in responses]

    assert asyncio.run(read_late()) == [*range(100), -1]


def test_a_sender_that_does_not_wait_is_stopped():
    async def read_late():
        emitter = Emitter([1] * 100, max_unread=MIB, waits=False)
        await ticks(300)
        assert emitter.sent < 50
        with emitter.stream as responses, pytest.raises(OdlaError, match="max_response") as raised:
            [response async for response in responses]
        assert raised.value.status is OdlaStatus.MEM_ERROR

    asyncio.run(read_late())
