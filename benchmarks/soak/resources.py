"""What the server and its workers hold of the host, and whether that levels off."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_MIB = 2**20
# How far each may rise between the start and the end of the judged samples. Caches and pools move by this much.
SLACK = {"memory, MiB": 32, "shared memory, MiB": 64, "descriptors": 40, "threads": 4}
FEWEST_SAMPLES = 30


class Sample(NamedTuple):
    at: float
    pid: int
    held: dict[str, float]


class Trend(NamedTuple):
    resource: str
    early: float
    late: float
    peak: float

    @property
    def level(self):
        return self.late - self.early <= SLACK[self.resource]


def device_worker(server_pid):
    """A younger one is an upload's trial."""
    return min(psutil.Process(server_pid).children(), key=psutil.Process.create_time, default=None)


def _shared_bytes(pid):
    """Memory files by the pages that they hold, whether or not this process has touched them."""
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.readlink().name.startswith("memfd:"):
                status = path.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def sample(process):
    memory = process.memory_info()
    held = (
        (memory.rss - memory.shared) / _MIB,
        _shared_bytes(process.pid) / _MIB,
        process.num_fds(),
        process.num_threads(),
    )
    return Sample(time.perf_counter(), process.pid, dict(zip(SLACK, held, strict=True)))


def trends(samples):
    """The medians of the first and the last third, which a burst does not move."""
    third = len(samples) // 3
    series = {resource: [each.held[resource] for each in samples] for resource in SLACK}
    return [
        Trend(resource, statistics.median(values[:third]), statistics.median(values[-third:]), max(values))
        for resource, values in series.items()
    ]
