"""What the server and its workers hold of the host, and whether that levels off."""

import contextlib
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_MIB = 2**20
# How far each may rise between the start and the end of the judged samples. Caches and pools move by this much.
# Each mapping has a copy of its file's descriptor, and a worker keeps its latest 256 resident regions mapped.
SLACK = {"memory, MiB": 32, "shared memory, MiB": 64, "descriptors": 40, "mappings' descriptors": 256, "threads": 4}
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


class Descriptor(NamedTuple):
    name: str
    inode: int
    stored_bytes: int  # in the file's pages, whether or not this process has touched them


def _descriptors(pid):
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            name, status = str(path.readlink()), path.stat()
            yield Descriptor(name, status.st_ino, 512 * status.st_blocks)


def _split(pid):
    """Its ordinary descriptors, one for each memory file, and how many more those files have."""
    descriptors = list(_descriptors(pid))
    others = [each for each in descriptors if not each.name.startswith("/memfd:")]
    memory_files = list({each.inode: each for each in descriptors if each.name.startswith("/memfd:")}.values())
    return others, memory_files, len(descriptors) - len(others) - len(memory_files)


def count_files(pid):
    """Without the folder for uploads, which a server holds from its first upload on."""
    others, memory_files, _ = _split(pid)
    return sum(not re.search(r"/tensorpier-uploads-\w+$", each.name) for each in others) + len(memory_files)


def count_sockets(pid):
    return sum(each.name.startswith("socket:") for each in _descriptors(pid))


def sample(process, connections=0):
    """`connections` is how many its clients hold open, which is their choice and no leak."""
    memory, (others, memory_files, mappings) = process.memory_info(), _split(process.pid)
    held = (
        (memory.rss - memory.shared) / _MIB,
        sum(each.stored_bytes for each in memory_files) / _MIB,
        len(others) + len(memory_files) - connections,
        mappings,
        process.num_threads(),
    )
    return Sample(time.perf_counter(), process.pid, dict(zip(SLACK, held, strict=True)))


def trends(samples):
    """The lower quartiles of the first and the last third. A leak lifts those, and working memory does not."""
    third = len(samples) // 3
    series = {resource: [each.held[resource] for each in samples] for resource in SLACK}
    return [
        Trend(resource, statistics.quantiles(values[:third])[0], statistics.quantiles(values[-third:])[0], max(values))
        for resource, values in series.items()
    ]
