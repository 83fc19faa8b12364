"""The SDK's fast ways beside its plain ones and stock clients, on an identity model and with a key."""

import asyncio
import contextlib
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tensorpier
from benchmarks import identity_models, perf_analyzer, servers, shared_server, stock_client
from benchmarks.measuring import in_turns, latencies, median_milliseconds, print_header, print_row, ratio

_KEY = shared_server.key_of("sdk")
_SMALL = {"x": np.random.default_rng(0).random((1, 16), np.float32)}
_LARGE = {"x": np.random.default_rng(0).random((1, 4 * 2**20), np.float32)}


def _for(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        yield _SMALL


def _loop_rate(pier, seconds):
    taken = latencies(partial(pier.infer, "identity", _SMALL), seconds)
    return len(taken) / sum(taken)


def _checked(outputs):
    if outputs["y"].tobytes() != _SMALL["x"].tobytes():
        raise RuntimeError(f"the identity model gave {outputs}")
    return 1


def _map_rate(pier, model, seconds):
    began = time.perf_counter()
    return sum(map(_checked, pier.map(model, _for(seconds), progress=False))) / (time.perf_counter() - began)


def _async_map_rate(url, seconds):
    async def source():
        for inputs in _for(seconds):
            yield inputs

    async def rate():
        async with tensorpier.AsyncClient(url, _KEY) as pier:
            await pier.infer("identity", _SMALL)
            began = time.perf_counter()
            count = sum([_checked(outputs) async for outputs in pier.map("identity", source(), progress=False)])
            return count / (time.perf_counter() - began)

    return asyncio.run(rate())


def _best_rate(triton, seconds):
    """A stream is no faster, and perf_analyzer sometimes hangs on one."""
    return max(perf_analyzer.rate(triton, "identity", _SMALL["x"].size, seconds, door) for door in ("http", "grpc"))


def _stock_latency(server, key, seconds):
    tensors = stock_client.tensors("grpc", _LARGE)
    with stock_client.connect(server, "grpc", key) as infer:
        np.testing.assert_array_equal(infer("identity", tensors).as_numpy("y"), _LARGE["x"])
        return median_milliseconds(lambda: infer("identity", tensors).as_numpy("y"), seconds)


def _large_latency(pier, seconds):
    np.testing.assert_array_equal(pier.infer("identity", _LARGE)["y"], _LARGE["x"])
    return median_milliseconds(partial(pier.infer, "identity", _LARGE), seconds)


def _write_models(folder):
    identity_models.write(folder)
    alone = folder / "tensorpier/alone"
    (alone / "1").mkdir(parents=True)
    (alone / "1/model.onnx").write_bytes((folder / "tensorpier/identity/1/model.onnx").read_bytes())
    (alone / "config.pbtxt").write_text("max_batch_size: 0")


def run(rounds, seconds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_models(folder)
        ours = stack.enter_context(shared_server.start({"sdk": 1}, "--models", folder / "tensorpier"))
        triton = stack.enter_context(servers.triton(folder / "batching"))
        urls = {door: f"{door}://{address}" for door, address in ours.addresses.items()}
        client = partial(tensorpier.Client, key=_KEY)
        near = {door: stack.enter_context(client(url)) for door, url in urls.items()}
        far = {door: stack.enter_context(client(url, shared_memory=False)) for door, url in urls.items()}
        near["grpc"].infer("alone", _SMALL)  # which loads it

        small = {
            "Triton, batching: 16 of perf_analyzer, on its faster protocol": partial(_best_rate, triton, seconds),
            "a loop of infer, grpc": partial(_loop_rate, near["grpc"], seconds),
            "map, grpc": partial(_map_rate, near["grpc"], "identity", seconds),
            "map, grpc, asyncio": partial(_async_map_rate, urls["grpc"], seconds),
            "map, grpc, a model that cannot be batched": partial(_map_rate, near["grpc"], "alone", seconds),
            "map, http": partial(_map_rate, near["http"], "identity", seconds),
        }
        rates = in_turns(list(small.values()), rounds)
        print_header("64 B requests", "Caller", "Rate", "Against a loop", "Against Triton")
        for name, own in zip(small, rates, strict=True):
            print_row(name, f"{statistics.median(own):.0f}/s", ratio(own, rates[1]), ratio(own, rates[0]))

        large = {
            "tritonclient, grpc, to Triton": partial(_stock_latency, triton, None, seconds),
            "tritonclient, grpc": partial(_stock_latency, ours, _KEY, seconds),
            "SDK, grpc, in chunks": partial(_large_latency, far["grpc"], seconds),
            "SDK, http": partial(_large_latency, far["http"], seconds),
            "SDK, shared memory": partial(_large_latency, near["grpc"], seconds),
        }
        times = in_turns(list(large.values()), rounds)
        columns = "Caller", "Time", "Against chunks", "Against tritonclient", "Against tritonclient to Triton"
        print_header("16 MiB in and out, on the server's host; a ratio above 1 is faster", *columns)
        for name, own in zip(large, times, strict=True):
            print_row(name, f"{statistics.median(own):.1f} ms", *[ratio(times[peer], own) for peer in (2, 1, 0)])
