"""A light tenant's latency while an admin floods each listing of a server with 1,000 tenants and 500 models."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import uvloop

from benchmarks import frontend_flood, shared_server
from benchmarks.frontend_flood import CALLERS, HTTP, TRANSPORTS, UNARY, Load
from benchmarks.measuring import print_header, print_row
from benchmarks.raw_clients import HttpConnection, connect, http_request
from tensorpier.protocol import accelerator_pb, inference_pb
from tests.support import onnx_models

TENANTS, MODELS, MODELS_EACH = 1000, 500, 12
_INFERENCE, _ACCELERATOR = "/inference.GRPCInferenceService/", "/tensorpier.v1.Accelerator/"
_IDS = [f"{number:041}" for number in range(4096)]
_REQUESTS = {
    (HTTP, "/metrics"): b"",
    (HTTP, "/v1/overview"): b"",
    (HTTP, "/v1/usage"): b"",
    (HTTP, "/v2/models/stats"): b"",
    (HTTP, "/v2/repository/index"): b"{}",
    (HTTP, "/v2/models/numbers/config"): b"",
    (HTTP, "/v1/tensors/renew"): json.dumps({"ids": _IDS}).encode(),
    (UNARY, _ACCELERATOR + "Overview"): b"",
    (UNARY, _ACCELERATOR + "Usage"): b"",
    (UNARY, _INFERENCE + "ModelStatistics"): b"",
    (UNARY, _INFERENCE + "RepositoryIndex"): b"",
    (UNARY, _INFERENCE + "ModelConfig"): inference_pb.ModelConfigRequest(name="numbers").SerializeToString(),
    (UNARY, _ACCELERATOR + "RenewTensors"): accelerator_pb.RenewTensorsRequest(ids=_IDS).SerializeToString(),
}


async def _call_every_tenants_models(server):
    connection, body = await connect(HttpConnection, server.addresses["http"]), frontend_flood.numbers(HTTP).body
    for call in range(TENANTS * MODELS_EACH):
        headers = {"authorization": f"Bearer {shared_server.key_of(f'tenant-{call // MODELS_EACH}')}"}
        response = asyncio.get_running_loop().create_future()
        connection.send(
            http_request("POST", f"/v2/models/model-{call % MODELS}/infer", headers, body), response.set_result
        )
        if await response is None:
            raise RuntimeError("a tenant's call failed")
    connection.transport.abort()


@contextlib.contextmanager
def serving():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("numbers", *(f"model-{number}" for number in range(MODELS))):
            onnx_models.save(onnx_models.scale(3), Path(folder, f"{name}.onnx"))
        weights = dict.fromkeys(["light", *(f"tenant-{number}" for number in range(TENANTS))], 1)
        with shared_server.start(weights, "--models", folder) as server:
            uvloop.run(_call_every_tenants_models(server))
            yield server


def run(rounds, seconds):
    title = (
        f"{CALLERS} callers with an admin's key, on a server whose {TENANTS:,} tenants have each used {MODELS_EACH} of "
        f"{MODELS} models. A light tenant's p99 in ms, by its transport"
    )
    with serving() as server:
        print_header(title, "Flood", "Served a second", "Refused", *TRANSPORTS)
        for (transport, path), body in _REQUESTS.items():
            load = Load(transport, path, body, sender="admin")
            outcomes, latencies = frontend_flood.measure(server, load, rounds * seconds)
            rates = [f"{outcomes[success] / (rounds * seconds):.0f}" for success in (True, False)]
            name = path if transport == HTTP else path.rpartition("/")[2]
            print_row(f"{transport}: {name}", *rates, *(f"{1e3 * np.percentile(each, 99):.0f}" for each in latencies))
