"""`pier.sequence`, and what the SDK does not send twice."""

import asyncio

import numpy as np
import pytest

import tensorpier
from tensorpier import InvalidRequestError, OdlaError, OdlaStatus
from tensorpier._calls import ConnectionLostError, UnreachableError
from tensorpier.protocol.errors import Cause


def value(number):
    return {"value": np.array([[number]], np.int32)}


def history(outputs):
    return outputs["history"][0].tolist()


def is_live(server, sequence_id):
    tensor = {"name": "value", "datatype": "INT32", "shape": [1, 1], "data": [0]}
    body = {"inputs": [tensor], "parameters": {"sequence_id": sequence_id, "sequence_end": True}}
    return server.http("POST", "/v2/models/history/infer", body).code == 200


def test_sequences_keep_their_own_state_and_end_with_their_blocks(streaming, door):
    with streaming.client(door) as pier:
        with pier.sequence("history") as first, pier.sequence("history", id=41) as second:
            with pytest.raises(InvalidRequestError, match="INT32"):
                first.infer({"value": np.ones((1, 1))})
            assert [history(each.infer(value(n))) for n, each in enumerate([first, second])] == [[0], [1]]
            assert [history(outputs) for outputs in first.stream(value(2))] == [[0, 2]]
            assert history(second.infer(value(3), end=True)) == [1, 3]
            with pytest.raises(InvalidRequestError, match="has ended"):
                second.infer(value(4))
            runs = streaming.statistics("history")["execution_count"]
        assert streaming.statistics("history")["execution_count"] == runs
    assert not is_live(streaming, first.id)


def test_overlapping_async_calls_run_in_order(streaming, door):
    async def run():
        async with tensorpier.AsyncClient(streaming.url(door)) as pier, pier.sequence("history") as sequence:
            await asyncio.gather(*(sequence.infer(value(number)) for number in range(8)))
            return sequence.id, [history(outputs) async for outputs in sequence.stream(value(8))]

    sequence_id, histories = asyncio.run(run())
    assert (histories, is_live(streaming, sequence_id)) == ([[*range(9)]], False)


def test_a_state_that_the_server_has_lost_is_a_reset(streaming, door):
    with streaming.client(door) as pier, pier.sequence("history") as sequence:
        sequence.infer(value(1))
        assert is_live(streaming, sequence.id)  # which ends it
        with pytest.raises(OdlaError) as raised:
            sequence.infer(value(2))
    assert raised.value.status is OdlaStatus.PARTITION_RESET


class FailsOnce:
    """A transport that fails one call, before sending it or after the first piece of its reply."""

    def __init__(self, pier, error, has_run):
        self._transport, self._errors, self._has_run = pier._transport, [error], has_run
        self.close, pier._transport = self._transport.close, self

    def send(self, *arguments):
        reply = self._transport.send(*arguments) if self._has_run or not self._errors else None
        if self._errors:
            raise self._errors.pop()
        return reply

    def stream(self, *arguments):
        for piece in self._transport.stream(*arguments) if self._has_run or not self._errors else ():
            yield piece
            if self._errors:
                break
        if self._errors:
            raise self._errors.pop()


@pytest.mark.parametrize("error", [Cause.QUEUE_FULL.error("full"), UnreachableError.at("there", "refused")])
def test_a_call_that_has_not_run_is_sent_again(streaming, door, error):
    with streaming.client(door) as pier, pier.sequence("history") as sequence:
        FailsOnce(pier, error, has_run=False)
        assert history(sequence.infer(value(1))) == [1]
        FailsOnce(pier, error, has_run=False)
        assert [history(outputs) for outputs in sequence.stream(value(2))] == [[1, 2]]


@pytest.mark.parametrize("error", [ConnectionLostError.at("there", "reset"), Cause.UNAVAILABLE.error("a gateway's")])
def test_a_call_that_may_have_run_is_not(streaming, door, error):
    with streaming.client(door) as pier, pier.sequence("history") as sequence:
        sequence.infer(value(1))
        FailsOnce(pier, error, has_run=True)
        with pytest.raises(OdlaError) as raised:
            sequence.infer(value(2))
        assert (raised.value.status, history(sequence.infer(value(3)))) == (OdlaStatus.PARTITION_RESET, [1, 2, 3])


def test_a_stream_that_has_responded_is_not_sent_again(streaming, door, gate):
    with streaming.client(door) as pier:
        FailsOnce(pier, ConnectionLostError.at("there", "reset"), has_run=True)
        responses = pier.stream("count", {"count": np.array([2], np.int32)}, parameters={"gate": str(gate)})
        assert next(responses)["number"][0] == 0
        with pytest.raises(OdlaError) as raised:
            next(responses)
    assert raised.value.status is OdlaStatus.PARTITION_RESET


def test_a_map_fails_each_item_of_a_sequence_model(streaming, door):
    with streaming.client(door) as pier:
        results = list(pier.map("history", [value(1)] * 20, return_exceptions=True))
    assert all("sequence_id" in str(result) for result in results)
