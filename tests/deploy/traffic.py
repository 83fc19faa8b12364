"""Callers of a gateway."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from tests.support.server import wait_until

DOORS = ("http", "grpc")
REPLICA = "tensorpier-replica"
_MOST_CALLS, _MOST_SECONDS = 50_000, 240
# Too large for the gateway to hold whole; large enough to be sent in chunks.
_SIZES = {1: 100_000, 9: 600_000}


def replica_for(gateway, door, headers):
    """The name of the replica that answers a caller who sends these."""
    if door == "http":
        return gateway.http("GET", "/v2/health/live", headers=headers, key=None).headers[REPLICA]
    with grpc.insecure_channel(gateway.address("grpc")) as channel:
        method = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
        _, call = method.with_call(b"", metadata=list(headers.items()), timeout=60)
        return dict(call.initial_metadata())[REPLICA]


def homes(gateway, keys, door="http"):
    time.sleep(0.1)  # callers poll this, which would take the cores from a replica that is starting
    return {key: replica_for(gateway, door, {"authorization": f"Bearer {key}"}) for key in keys}


@contextmanager
def load(gateway, keys, **options):
    """Each tenant makes stateless SDK calls at both doors, and checks each answer. A failure is raised at the end.

    Gives a function that returns once every caller has been answered some more.
    """
    keys = list(keys)
    done, give_up_at = threading.Event(), time.monotonic() + _MOST_SECONDS
    counts = dict.fromkeys(itertools.product(keys, DOORS), 0)

    def call(caller):
        key, door = caller
        with gateway.client(door, key=key, **options) as pier:
            while not done.wait(0.15) and counts[caller] < _MOST_CALLS and time.monotonic() < give_up_at:
                turn = (counts[caller] + keys.index(key)) % 12
                x = np.full(_SIZES.get(turn, 4), counts[caller], np.float32)
                if turn % 4 == 3:
                    answers = pier.map("identity", [{"x": x + item} for item in range(8)], progress=False)
                    assert [answer["y"][0] for answer in answers] == [x[0] + item for item in range(8)]
                else:
                    assert np.array_equal(pier.infer("identity", {"x": x})["y"], x)
                counts[caller] += 1

    def goes_on():
        before = dict(counts)
        wait_until(lambda: any(each.done() for each in callers) or all(counts[c] > before[c] + 3 for c in counts))

    with ThreadPoolExecutor(len(counts)) as pool:
        callers = [pool.submit(call, caller) for caller in counts]
        try:
            goes_on()
            yield goes_on
            goes_on()
        finally:
            done.set()
        for each in callers:
            each.result()
    print(f"{sum(counts.values())} calls")
