"""The server's CPU time, memory, threads and descriptors, for a job of a usual size and for one ten times as large."""

import asyncio
import contextlib
import secrets
import statistics
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import tensorpier
from benchmarks import shared_server
from benchmarks.measuring import print_header, print_row
from benchmarks.shared_server import key_of
from benchmarks.soak import stateful_models
from tests.support import onnx_models, text_models

_FACTOR = 10
_ROW = {"x": np.ones((1, 8), np.float32)}
_AT_ONCE = 16
# A standby starts in the background, and would be counted for whichever job it overlaps.
_FLAGS = "--frontends=1", "--no-standby-worker"
_GREEDY = {"temperature": 0, "ignore_eos": True}


class Case(NamedTuple):
    """A job is a function of a server's URL and a size. It yields once, when the server holds most."""

    name: str
    size: int
    write_models: Callable
    job: Callable
    tenants: Callable = lambda _: 1


def _client(url, tenant="tenant0"):
    return tensorpier.AsyncClient(url, key_of(tenant), timeout=None)


async def _for_each(items, call):
    async def take_some():
        for item in left:
            await call(item)

    left = iter(items)
    await asyncio.gather(*(take_some() for _ in range(_AT_ONCE)))


def _read_reports(url):
    for path in ("/metrics", "/v1/usage", "/v1/overview", "/v2/models/stats"):
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {key_of('admin')}"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            reply.read()


def _decoder(folder, _):
    text_models.decoder(folder / "writer", max_position_embeddings=2**15)


def _scalers(folder, count):
    for number in range(count):
        onnx_models.save(onnx_models.scale(number), folder / f"model{number}.onnx")


def _generation(prompt=lambda _: 8, completion=lambda _: 1, at_once=lambda _: 1):
    async def generate(pier, size):
        """Each prompt is new, and has about a token for each character."""
        text = secrets.token_hex(prompt(size) // 2)
        async for _ in pier.generate("writer", text, max_tokens=completion(size), **_GREEDY):
            pass

    async def job(url, size):
        async with _client(url) as pier:
            await asyncio.gather(*(generate(pier, size) for _ in range(at_once(size))))
            yield

    return job


async def _embed(url, size):
    async with _client(url) as pier:
        await pier.embed("embedder", [f"{text_models.SENTENCES[0]} {number}" for number in range(size)])
        yield


def _sequences(model):
    async def job(url, size):
        async with _client(url) as pier:
            sequences = [pier.sequence(model) for _ in range(size)]
            await _for_each(sequences, lambda each: each.infer(_ROW, outputs=["y"]))
            yield
            await _for_each(sequences, lambda each: each.infer(_ROW, outputs=["y"], end=True))

    return job


def _sums(folder, _):
    stateful_models.write_sums(folder, idle_seconds=600, slots=0)


async def _tenants(url, size):
    async def call(number):
        async with _client(url, f"tenant{number}") as pier:
            for _ in range(3):
                await pier.infer("model0", _ROW)

    await _for_each(range(size), call)
    _read_reports(url)
    yield


async def _models(url, size):
    names = [f"model{number}" for number in range(size)]
    async with _client(url, "admin") as pier:
        await _for_each(names, pier.load)
        await _for_each(names, lambda name: pier.infer(name, _ROW))
        _read_reports(url)
        yield
        await _for_each(names, pier.unload)


CASES = [
    Case("tokens of a prompt", 1000, _decoder, _generation(prompt=int)),
    Case("tokens of a completion", 200, _decoder, _generation(completion=int)),
    Case("completions at once", 24, _decoder, _generation(completion=lambda _: 32, at_once=int)),
    Case("texts in a batch", 1000, lambda folder, _: text_models.embedder(folder / "embedder"), _embed),
    Case("open sequences", 400, _sums, _sequences("sums")),
    Case("open sequences of a Python model", 400, _sums, _sequences("python_sums")),
    Case("tenants", 200, lambda folder, _: _scalers(folder, 1), _tenants, tenants=int),
    Case("models", 50, _scalers, _models),
]


def _processes(server):
    return [parent := psutil.Process(server.pid), *parent.children(recursive=True)]


def _cpu_seconds(server):
    return sum(sum(process.cpu_times()[:4]) for process in _processes(server))


def _held(server):
    processes = _processes(server)
    memory = sum(each.rss - each.shared for each in map(psutil.Process.memory_info, processes)) / 2**20
    return memory, sum(each.num_threads() for each in processes), sum(each.num_fds() for each in processes)


async def _turn(server, case, size):
    before = _cpu_seconds(server)
    [held] = [_held(server) async for _ in case.job(f"http://{server.addresses['http']}", size)]
    return _cpu_seconds(server) - before, *held


def _measure(case, size, rounds):
    """The medians of the rounds. A first one, which pays for imports and caches, is left out."""
    with contextlib.ExitStack() as stack:
        case.write_models(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())), size)
        weights = {f"tenant{number}": 1 for number in range(case.tenants(size))}
        server = stack.enter_context(shared_server.start(weights, "--models", folder, *_FLAGS))
        turns = [asyncio.run(_turn(server, case, size)) for _ in range(1 + rounds)]
    return [statistics.median(figures) for figures in zip(*turns[1:], strict=True)]


def run(rounds, _seconds):
    columns = "CPU seconds", "Ratio", "Memory, MiB", "Ratio", "Threads", "Descriptors"
    print_header("A usual size, and ten times that", "What grows", "Sizes", *columns)
    for case in CASES:
        sizes = case.size, _FACTOR * case.size
        cpu, memory, *counts = zip(*(_measure(case, size, rounds) for size in sizes), strict=True)
        cells = _pair(cpu, ".2f"), f"{cpu[1] / cpu[0]:.1f}", _pair(memory), f"{memory[1] / memory[0]:.2f}"
        print_row(case.name, _pair(sizes), *cells, *map(_pair, counts))


def _pair(figures, form=",.0f"):
    return " and ".join(format(each, form) for each in figures)
