"""What the tensor routes gain from their own path through uvicorn's protocol, over plain ASGI."""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import identity_models, raw_http, servers
from benchmarks.measuring import in_turns, print_header, print_row, ratio

_SIZES = {"64 B": 16, "600 KB": 150_000}


async def _rate(server, elements, connections, seconds):
    address = server.addresses["http"]
    request = raw_http.infer_request(address, None, "identity", {"x": np.ones((1, elements), np.float32)})
    async with raw_http.connect(address, [request] * connections) as repeat:
        await repeat(seconds / 10)
        began = time.perf_counter()
        return await repeat(seconds) / (time.perf_counter() - began)


def _measure(*case):
    return uvloop.run(_rate(*case))


def run(rounds, seconds):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "identity.onnx").write_bytes(identity_models.as_onnx())
        flags = "--models", folder, "--frontends", "1"
        with (
            servers.tensorpier(*flags) as own,
            servers.serving([sys.executable, "-m", "benchmarks.asgi_server", *flags]) as plain,
        ):
            print_header("An identity model's calls a second", "Size", "Connections", "Own path", "Plain ASGI", "Ratio")
            for size, elements in _SIZES.items():
                for connections in (1, 16):
                    turns = [partial(_measure, server, elements, connections, seconds) for server in (own, plain)]
                    rates = in_turns(turns, rounds)
                    medians = (f"{statistics.median(each):.0f}" for each in rates)
                    print_row(size, str(connections), *medians, ratio(*rates))
