"""How busy 64 clients keep the simulated accelerator, and how often an input is copied on the way to it."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc
import uvloop
from onnx import TensorProto, helper, numpy_helper

import tensorpier
from benchmarks import raw_http, servers
from benchmarks.load import Load, Sample
from benchmarks.measuring import print_header, print_row
from benchmarks.simulated.worker import BATCH_SECONDS, ROW_SECONDS, WIDTH

MODEL, CLIENTS = "simulated", 64
SIZES = {"64 B": 16, "600 KB": 3 * 224 * 224}
BEST_RATE = CLIENTS / (BATCH_SECONDS + CLIENTS * ROW_SECONDS)
_COLD_SECONDS = 10
_COUNTED_REQUESTS = 200


def write_model(folder):
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name, width in (("x", "length"), ("y", WIDTH))
    )
    bounds = {"start": 0, "end": WIDTH, "axis": 1}
    constants = [numpy_helper.from_array(np.array([value]), name) for name, value in bounds.items()]
    graph = helper.make_graph([helper.make_node("Slice", ["x", *bounds], ["y"])], MODEL, [x], [y], constants)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), folder / f"{MODEL}.onnx"
    )


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as name, Load(1) as checked:
        write_model(folder := Path(name))
        print_header(
            f"A simulated accelerator, whose best rate is {BEST_RATE:,.0f} a second, with {CLIENTS} clients over HTTP",
            *("Input", "Requests a second", "Of its best", "Busy", "Rows in a batch", "Of its best, first 10 s"),
        )
        with _start(folder) as server:
            for label, length in SIZES.items():
                samples = _samples(length)
                cold_rate, spells = uvloop.run(_spells(server, samples, rounds, seconds))
                checked.run(server.addresses["http"], MODEL, samples, CLIENTS, 1, tolerance=0)
                rate, busy, rows = (statistics.median(column) for column in zip(*spells, strict=True))
                rates, busies = [spell[0] / BEST_RATE for spell in spells], [spell[1] for spell in spells]
                print_row(
                    *(label, f"{rate:,.0f}", f"{rate / BEST_RATE:.2f} ({min(rates):.2f} to {max(rates):.2f})"),
                    *(
                        f"{busy:.2f} ({min(busies):.2f} to {max(busies):.2f})",
                        f"{rows:.0f}",
                        f"{cold_rate / BEST_RATE:.2f}",
                    ),
                )
        _count_copies(folder)


def _start(folder, env=None):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "benchmarks.simulated.server", "--model", f"{MODEL}={folder / MODEL}.onnx"]
    return servers.serving(command, {**os.environ, "PYTHONPATH": path, **(env or {})})


def _samples(length):
    inputs = np.random.default_rng(0).standard_normal((8, 1, length), np.float32)
    return [Sample({"x": x}, x[:, :WIDTH]) for x in inputs]


async def _spells(server, samples, rounds, seconds):
    """The rate from a cold start, and then the rate, the busy part and the mean batch of each spell."""
    address = server.addresses["http"]
    requests = [raw_http.infer_request(address, None, MODEL, sample.inputs) for sample in samples]
    spells = []
    async with raw_http.connect(address, requests * (CLIENTS // len(requests))) as repeat:
        cold_rate = await repeat(_COLD_SECONDS) / _COLD_SECONDS
        await asyncio.to_thread(_run_every_batch_size, address, samples[0].inputs["x"])
        load = asyncio.create_task(repeat((rounds + 1) * seconds))
        await asyncio.sleep(seconds / 2)
        before = await asyncio.to_thread(_counts, address)
        for _ in range(rounds):
            await asyncio.sleep(seconds)
            elapsed, batches, rows = (after := await asyncio.to_thread(_counts, address)) - before
            spells.append((rows / elapsed, (batches * BATCH_SECONDS + rows * ROW_SECONDS) / elapsed, rows / batches))
            before = after
        await load
    return cold_rate, spells


def _run_every_batch_size(address, row):
    """Otherwise the first runs of rare sizes would fall into the spells at random."""
    with tensorpier.Client(f"http://{address}") as pier:
        for rows in range(1, CLIENTS + 1):
            pier.infer(MODEL, {"x": row.repeat(rows, 0)})


def _counts(address):
    with urllib.request.urlopen(f"http://{address}/v2/models/{MODEL}/stats") as reply:
        (counts,) = json.load(reply)["model_stats"]
    return np.array([time.perf_counter(), counts["execution_count"], counts["inference_count"]])


def _count_copies(folder):
    library, counter = folder / "copies.so", folder / "copied"
    source = Path(__file__).with_name("copies.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-fno-builtin", "-o", library, source, "-ldl"], check=True)
    counter.write_bytes(bytes(8))
    sample = _samples(SIZES["600 KB"])[0]
    x = sample.inputs["x"]
    print_header(
        "Copies of a 600 KB input in the server and its worker, after the kernel's from the socket",
        "Protocol",
        "Copies",
    )
    with _start(folder, {"LD_PRELOAD": str(library), "COPIES_FILE": str(counter)}) as server:
        request = raw_http.infer_request(server.addresses["http"], None, MODEL, sample.inputs)

        async def over_http():
            async with raw_http.connect(server.addresses["http"], [request] * 16) as repeat:
                return await repeat(1)

        def over_grpc():
            tensor = tritonclient.grpc.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
            with tritonclient.grpc.InferenceServerClient(server.addresses["grpc"]) as client:
                return len([client.infer(MODEL, [tensor]) for _ in range(_COUNTED_REQUESTS)])

        for label, send in (("HTTP", lambda: uvloop.run(over_http())), ("gRPC", over_grpc)):
            send()
            before = np.fromfile(counter, np.uint64)[0]
            requests = send()
            print_row(label, f"{(np.fromfile(counter, np.uint64)[0] - before) / (requests * x.nbytes):.2f}")
