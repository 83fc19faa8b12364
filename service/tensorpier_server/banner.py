"""What the server prints once it is ready."""

import json

from tensorpier.protocol import __version__
from tensorpier_server import example
from tensorpier_server.core import Core
from tensorpier_server.targets import Device

_TOPK_REQUEST = {"inputs": [{"datatype": "FP32", "shape": [4], "data": [1, 9, 3, 7]}], "params": {"k": 2}}
_MODELS_LISTED = 10


def banner(core: Core, device: Device, http_address: str, grpc_address: str) -> str:
    states = core.repository.index()
    ready = list(dict.fromkeys(state["name"] for state in states if state["state"] == "READY"))
    more = f" and {len(ready) - _MODELS_LISTED} more" if len(ready) > _MODELS_LISTED else ""
    if core.settings.example and example.NAME not in core.settings.model:
        route, request = f"/v2/models/{example.NAME}/infer", json.dumps(example.REQUEST)
    else:
        route, request = "/v1/ops/topk/run", json.dumps(_TOPK_REQUEST)
    return "\n".join(
        [
            f"tensorpier {__version__} is ready",
            f"  HTTP    http://{http_address}  (OpenAPI at /docs)",
            f"  gRPC    grpc://{grpc_address}",
            f"  device  {device.name}, {device.threads} threads",
            f"  models  {', '.join(ready[:_MODELS_LISTED]) or 'none'}{more}",
            *(f"  failed  {state['reason']}" for state in states if state["state"] != "READY"),
            f"  ops     {', '.join(op.name for op in core.ops)}",
            "Try it:",
            f"  curl http://{http_address}{route} -d '{request}'",
        ]
    )
