"""One of the soak's tenants, with the SDK's clients for each way that its tensors can travel."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensorpier
from benchmarks.servers import Running
from benchmarks.shared_server import key_of
from benchmarks.soak import models
from benchmarks.soak.faults import Faults
from benchmarks.soak.judging import Judge
from tensorpier.protocol.errors import Cause

MAX_QUEUE = 48
UPLOAD = "own"  # the name of every tenant's
QUOTA_BYTES = 4 * 2**20
# What other acts leave to their leases.
_LEFT_OVER_BYTES = 128 * 1024


@dataclass
class Tenant:
    """A tenant's key, clients and random choices."""

    name: str
    server: Running
    random: np.random.Generator
    judge: Judge
    faults: Faults
    folder: Path

    def __post_init__(self):
        self.key = key_of(self.name)
        self.next_sequence_id = itertools.count(1).__next__
        self.clients = {
            (door, local): self.connect(door, local) for door in ("http", "grpc") for local in (True, False)
        }

    def connect(self, door, shared_memory=True):
        """Nothing is retried, so that every error is judged."""
        url = f"{door}://{self.server.addresses[door]}"
        return tensorpier.AsyncClient(url, self.key, timeout=None, retries=0, shared_memory=shared_memory)

    def any_client(self):
        return self.pick(list(self.clients.values()))

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def between(self, least, most):
        return int(self.random.integers(least, most + 1))

    def numbers(self, *shape):
        return models.numbers(self.random, *shape)

    def lost_from_now(self):
        """Allows the errors of a tensor that only the worker has, once the worker has died."""
        return _lost_once(lambda: self.faults.worker_died_at)

    def instance_lost_from_now(self):
        """Allows the errors of a Python model's stream or sequence, once an instance has died."""
        return _lost_once(lambda: self.faults.instance_died_at)

    async def clear_account(self):
        """After a lost call, which may have left an upload, or a tensor that only its lease will free."""
        async with tensorpier.AsyncClient(f"http://{self.server.addresses['http']}", self.key) as pier:
            if (await pier.usage())[0]["uploads"]:
                await pier.unload(UPLOAD)
            while (await pier.usage())[0]["memory_bytes"] > _LEFT_OVER_BYTES:  # noqa: ASYNC110
                await asyncio.sleep(0.5)

    async def close(self):
        await asyncio.gather(*(client.close() for client in self.clients.values()))


def _lost_once(died_at):
    now = time.perf_counter()
    return lambda error: error.cause in (Cause.WORKER_LOST, Cause.EVICTED) and died_at() >= now
