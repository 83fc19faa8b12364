"""What the server prints once it is ready."""

import json

from tensorpier.protocol import __version__
from tensorpier_server import example
from tensorpier_server.engine.core import Core
from tensorpier_server.registry.ops.user import ServedUserOp
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.tenants.tenant import ANONYMOUS

_TOPK_REQUEST = {"inputs": [{"datatype": "FP32", "shape": [4], "data": [1, 9, 3, 7]}], "params": {"k": 2}}
_NAMES_LISTED = 10


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return (", ".join(names[:_NAMES_LISTED]) or "none") + more


def banner(core: Core, http_address: str, grpc_address: str) -> str:
    secure = "s" if core.settings.tls_cert else ""
    states = [state for _, entry in sorted(core.models.repository.entries.items()) for state in entry.states()]
    tenants = [tenant.name for tenant in core.tenants]
    key = "" if ANONYMOUS in tenants else ' -H "Authorization: Bearer $TENSORPIER_KEY"'
    ready = list(dict.fromkeys(state["name"] for state in states if state["state"] == "READY"))
    user_ops = [op.name for op in core.ops if isinstance(op, ServedUserOp)]
    if core.settings.example and not core.settings.model.get(example.NAME, ModelTable()).source:
        route, request = f"/v2/models/{example.NAME}/infer", json.dumps(example.REQUEST)
    else:
        route, request = "/v1/ops/topk/run", json.dumps(_TOPK_REQUEST)
    return "\n".join(
        [
            f"tensorpier {__version__} is ready",
            f"  HTTP    http{secure}://{http_address}  (a live view at /, OpenAPI at /docs)",
            f"  gRPC    grpc{secure}://{grpc_address}",
            *(f"  device  {home.device.name}, {home.device.threads} threads" for home in core.workers.device_contexts),
            f"  models  {_listed(ready)}",
            *(f"  failed  {state['reason']}" for state in states if state["state"] != "READY"),
            f"  ops     {len(core.ops) - len(user_ops)} built in" + "".join(f", {name}" for name in user_ops),
            *(f"  failed  {reason}" for reason in core.ops.unavailable.values()),
            f"  callers {_listed(tenants)}",
            "Try it:",
            f"  curl http{secure}://{http_address}{route}{key} -d '{request}'",
        ]
    )
