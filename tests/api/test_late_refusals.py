"""The errors of a client that overloads a front end are paced, and nobody else's."""

from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from tensorpier_server.api.late_refusals import LONGEST_SECONDS, LateRefusals
from tests.scheduler.simulation import caller
from tests.support import onnx_models
from tests.support.metrics import Metrics
from tests.support.server import Server, wait_until


def delays(arrivals):
    """For each pair of a caller and the seconds since the arrival before."""
    now, refusals = [1000.0], LateRefusals(lambda: now[0])
    for sender, gap in arrivals:
        now[0] += gap
        yield sender, now[0], refusals.delay_for(sender)


def test_a_full_queue_that_expires_at_once_is_told_at_once():
    assert not any(delay for _, _, delay in delays([(caller("a"), 0.0)] * 1023))


@given(st.integers(1000, 20_000))
def test_a_flood_is_paced_for_a_bounded_time_and_a_bystander_not_at_all(rate):
    flood, light = caller("flood"), caller("light")
    second = [(light, 0.0), *[(flood, 1 / rate)] * rate]
    results = list(delays([*second * 3, (flood, 60.0)]))
    assert not any(delay for sender, _, delay in results if sender is light)
    assert 0 < max(delay for _, _, delay in results) <= LONGEST_SECONDS + 1e-9
    assert results[-1][2] == 0


def test_held_errors_are_counted_at_once_and_all_arrive(model_folder):
    body, count = {**onnx_models.ENDLESS_SPIN, "parameters": {"timeout": 1}}, 1200
    with Server("--models", model_folder, "--no-short-lane") as server, server.device_held(), ExitStack() as stack:
        connections = [stack.enter_context(server.send_and_leave_open("spin", body)) for _ in range(count)]
        wait_until(lambda: Metrics(server).total("requests_total", target="spin") >= count)
        assert Metrics(server).total("bytes_in_flight") == 0
        assert {connection.recv(12) for connection in connections} <= {b"HTTP/1.1 504", b"HTTP/1.1 429"}
