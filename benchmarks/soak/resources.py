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


def open_files(pid):
    """Their names and statuses. A file counts once, though each mapping of it has a descriptor of its own."""
    files = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            name, status = str(path.readlink()), path.stat()
            files[name, status.st_ino] = status
    return [(name, status) for (name, _), status in files.items()]


def count_sockets(pid):
    return sum(name.startswith("socket:") for name, _ in open_files(pid))


def sample(process, connections=0):
    """`connections` is how many its clients hold open, which is their choice and no leak."""
    memory = process.memory_info()
    # By the pages that they hold, whether or not this process has touched them.
    shared = sum(512 * status.st_blocks for name, status in open_files(process.pid) if name.startswith("/memfd:"))
    held = (memory.rss - memory.shared) / _MIB, shared / _MIB, process.num_fds() - connections, process.num_threads()
    return Sample(time.perf_counter(), process.pid, dict(zip(SLACK, held, strict=True)))


def trends(samples):
    """The lower quartiles of the first and the last third. A leak lifts those, and working memory does not."""
    third = len(samples) // 3
    series = {resource: [each.held[resource] for each in samples] for resource in SLACK}
    return [
        Trend(resource, statistics.quantiles(values[:third])[0], statistics.quantiles(values[-third:])[0], max(values))
        for resource, values in series.items()
    ]
