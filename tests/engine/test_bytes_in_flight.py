"""`max_bytes_in_flight` refuses a request before its run, and never invites a retry after it."""

import http.client
import json
import os
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.tenants.in_flight import ByteReservation, BytesInFlight
from tensorpier_server.tenants.tally import Tallies, TallyFile
from tests.scheduler.simulation import caller
from tests.support import onnx_models
from tests.support.keyed_server import MIB, KeyedServer
from tests.support.metrics import Metrics
from tests.support.server import wait_until

STEPS = st.tuples(st.integers(0, 7), st.sampled_from(["before", "after", "shrink", "release"]), st.integers(0, MIB))


@given(st.lists(STEPS, max_size=120))
def test_the_ledgers_stay_bounded_and_end_empty(steps):
    in_flight, callers = BytesInFlight(4 * MIB), [caller("a"), caller("b"), caller("anonymous", keyed=False)]
    reservations = [ByteReservation(in_flight, callers[index % 3], 0) for index in range(8)]
    for index, step, size in steps:
        reservation = reservations[index]
        if step == "shrink":
            reservation.shrink(min(size, reservation.size))
        elif step == "release":
            reservation.release()
        else:
            try:
                reservation.grow(size, has_run=step == "after")
            except OdlaError as refusal:
                assert (refusal.status is OdlaStatus.RECOVERABLE_ERR) == (step == "before")
                reservation.release()
        assert 0 <= in_flight.total <= 2 * max(in_flight.limit, *(each.size for each in reservations))
    for reservation in reservations:
        reservation.release()
    ledgers = in_flight.admitted, in_flight.overdraft
    assert {in_flight.total, *(ledger.of(each.principal) for ledger in ledgers for each in callers)} == {0}


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, MIB), st.integers(0, MIB), st.booleans()), max_size=20))
def test_a_reservation_that_two_processes_grow_is_counted_once_and_goes_with_its_front_end(requests):
    file, sender = TallyFile.create(4), caller("a")
    columns = [BytesInFlight(64 * MIB, Tallies(file, column)) for column in range(4)]
    os.close(file.descriptor)
    held = [0, 0]
    for frontend, request, result, hangs_up in requests:
        own = ByteReservation(columns[2 * frontend], sender, request + MIB)
        engines = ByteReservation.continuing(columns[2 * frontend + 1], sender, own.reserved)
        if hangs_up:
            own.release()
        engines.grow(result, has_run=True)
        own.take_over(engines.hand_back())
        engines.grow(MIB)
        held[frontend] += 0 if hangs_up else request + MIB + result
        assert {column.total for column in columns} == {sum(held)}
    for column in columns[:2]:
        column.tallies.clear()
    assert columns[0].total == held[1]


def test_an_overdraft_holds_up_only_its_own_principal():
    in_flight, greedy, modest = BytesInFlight(4 * MIB), caller("greedy"), caller("modest")
    first, second = (ByteReservation(in_flight, greedy, 0) for _ in range(2))
    first.grow(2 * MIB, has_run=True)
    second.grow(3 * MIB, has_run=True)
    with pytest.raises(OdlaError, match="unread results"):
        in_flight.require_not_overdrawn(greedy)
    in_flight.require_not_overdrawn(modest)
    ByteReservation(in_flight, modest, 2 * MIB).release()
    second.release()
    in_flight.require_not_overdrawn(greedy)


@pytest.mark.slow
def test_every_run_is_delivered_and_every_429_has_not_run(tmp_path):
    onnx_models.save(onnx_models.fill(), tmp_path / "models/fill.onnx")
    request = json.dumps({**onnx_models.fill_request(4 * MIB), "parameters": {"binary_data_output": True}})
    limits = {"max_request": "1MiB", "max_bytes_in_flight": "40MiB"}
    with KeyedServer(tmp_path, {"slow": {"admin": True}, "other": {}}, models="models", **limits) as server:
        with ExitStack() as connections:
            unread = []
            for _ in range(4):
                connection = http.client.HTTPConnection(server.address("http"), timeout=60)
                connections.callback(connection.close)
                connection.request("POST", "/v2/models/fill/infer", request, {"authorization": f"Bearer {server.key}"})
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 * 1024)
                unread.append(connection.getresponse())
            assert [response.status for response in unread] == [200, 200, 429, 429]
            assert server.statistics("fill")["execution_count"] == 2
            with server.tenant("other", retries=0) as other:
                assert other.infer("fill", {"shape": np.array([MIB])})["y"].shape == (MIB,)
            assert all(response.read().endswith(bytes(16 * MIB)) for response in unread[:2])
        wait_until(lambda: Metrics(server).total("bytes_in_flight") == 0)
        assert server.http("POST", "/v2/models/fill/infer", request).code == 200
