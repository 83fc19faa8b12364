"""What the server's processes hold of the host, and whether that levels off."""

import asyncio
import contextlib
import re
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from tensorpier_server.executor.instance_process import SCRIPT

_MIB = 2**20
# How far each may rise between the start and the end of the judged samples. Caches and pools move by this much.
# Each mapping has a copy of its file's descriptor, and a worker keeps its latest 256 resident regions mapped.
SLACK = {"memory, MiB": 32, "shared memory, MiB": 64, "descriptors": 40, "mappings' descriptors": 256, "threads": 4}
FEWEST_SAMPLES = 30
_FRONTEND = "tensorpier_server.api.processes.main"
_WORKER = "tensorpier_server.worker.main"


class Sample(NamedTuple):
    """What a process, or a group of like ones, held at one moment."""

    at: float
    pid: int
    held: dict[str, float]


class Trend(NamedTuple):
    """How much of one resource was held early and late in a phase of the run, and at most."""

    resource: str
    early: float
    late: float
    peak: float

    @property
    def level(self):
        return self.late - self.early <= SLACK[self.resource]


def _children(server_pid, module):
    for child in psutil.Process(server_pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in child.cmdline():
                yield child


def device_worker(server_pid):
    """A younger one is its standby, or an upload's trial."""
    return min(_children(server_pid, _WORKER), key=psutil.Process.create_time, default=None)


def has_standby(server_pid):
    return len(list(_children(server_pid, _WORKER))) > 1


def frontends(server_pid):
    """Empty where the one front end shares the engine's process."""
    return list(_children(server_pid, _FRONTEND))


def instances(server_pid):
    return list(_children(server_pid, str(SCRIPT)))


def count_processes(server_pid):
    return len(psutil.Process(server_pid).children(recursive=True))


class Descriptor(NamedTuple):
    """An open file of a process."""

    name: str
    inode: int
    stored_bytes: int  # in the file's pages, whether or not this process has touched them


def _descriptors(pid):
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            name, status = str(path.readlink()), path.stat()
            yield Descriptor(name, status.st_ino, 512 * status.st_blocks)


def _split(processes):
    """Their ordinary descriptors, one for each memory file, and how many more those files have."""
    descriptors = [each for process in processes for each in _descriptors(process.pid)]
    others = [each for each in descriptors if not each.name.startswith("/memfd:")]
    memory_files = list({each.inode: each for each in descriptors if each.name.startswith("/memfd:")}.values())
    return others, memory_files, len(descriptors) - len(others) - len(memory_files)


def open_files(server_pid):
    """How many of each kind the engine and the front ends have. The folder for uploads is held from the first on."""
    others, memory_files, _ = _split([psutil.Process(server_pid), *frontends(server_pid)])
    names = (each.name for each in [*others, *memory_files])
    return Counter(re.sub(r"\[\d+\]", "", name) for name in names if not re.search(r"/tensorpier-uploads-\w+$", name))


def count_sockets(pid):
    """Without those whose peer has gone, as a pool keeps them after a front end's death."""
    dead = sum(each.status == psutil.CONN_CLOSE_WAIT for each in psutil.Process(pid).connections("tcp"))
    return sum(each.name.startswith("socket:") for each in _descriptors(pid)) - dead


def sample(*processes, connections=0):
    """Memory and threads are those of the largest, and the rest is the group's.

    `connections` is how many their clients hold open, which is the clients' choice and no leak.
    """
    others, memory_files, mappings = _split(processes)
    held = (
        max(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes)) / _MIB,
        sum(each.stored_bytes for each in memory_files) / _MIB,
        len(others) + len(memory_files) - connections,
        mappings,
        max(process.num_threads() for process in processes),
    )
    return Sample(time.perf_counter(), processes[0].pid, dict(zip(SLACK, held, strict=True)))


def trends(samples):
    """The lower quartiles of the first and the last third. A leak lifts those, and working memory does not."""
    third = len(samples) // 3
    series = {resource: [each.held[resource] for each in samples] for resource in SLACK}
    return [
        Trend(resource, statistics.quantiles(values[:third])[0], statistics.quantiles(values[-third:])[0], max(values))
        for resource, values in series.items()
    ]


async def until(condition):
    while not await asyncio.to_thread(condition):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
