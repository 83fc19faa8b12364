"""What the server prints once it is ready."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorpier.protocol import __version__
from tensorpier_server import example
from tensorpier_server.registry.entry import UNLOADED
from tensorpier_server.registry.model import Model
from tensorpier_server.registry.ops.user import ServedUserOp
from tensorpier_server.spec.model_settings import ModelTable
from tensorpier_server.telemetry.state import ServerState
from tensorpier_server.tenants.tenant import ANONYMOUS

_TOPK_REQUEST = {"inputs": [{"datatype": "FP32", "shape": [4], "data": [1, 9, 3, 7]}], "params": {"k": 2}}
_NAMES_LISTED = 10
_REASONS_FOR_A_CURE = 3
_LONGEST_REASON = 160


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return (", ".join(names[:_NAMES_LISTED]) or "none") + more


def _failures(reasons: list[str]) -> Iterator[str]:
    yield from (f"  failed  {reason}" for reason in reasons[:_NAMES_LISTED])
    if len(reasons) > _NAMES_LISTED:
        yield f"  failed  {len(reasons) - _NAMES_LISTED} more, which the log names"


def batching_notes(models: Iterable[Model]) -> Iterator[str]:
    """Which models cannot be batched, grouped by their cure so that a large folder takes only a few lines."""
    reasons_by_cure: defaultdict[str, dict[str, str]] = defaultdict(dict)
    unpadded: dict[str, None] = {}
    for model in models:
        if model.batches_only_equal_lengths:
            unpadded[model.name] = None
        elif not model.batchability.batched and model.backend.package:  # a computation's steps are batched singly
            reasons_by_cure[model.batchability.cure][model.name] = model.batchability.reason
    for cure, reasons in reasons_by_cure.items():
        names = list(reasons)
        for name in names[:_REASONS_FOR_A_CURE]:
            yield f"  note    {name} is not batched: {textwrap.shorten(reasons[name], _LONGEST_REASON)}"
        if rest := names[_REASONS_FOR_A_CURE:]:
            yield f"          nor are {_listed(rest)}; the log says why"
        yield f"          {cure}"
    if unpadded:
        yield f"  note    without pad_inputs, only requests of equal length share a batch: {_listed(list(unpadded))}"


def _restored(server: ServerState, state_dir: Path | None, tenants_with_usage: int) -> Iterator[str]:
    if state_dir is None:
        yield "  state   temporary: uploads, loads and usage end with this server (state_dir)"
        return
    repository, uploads = server.models.repository, server.models.uploads
    choices = sorted(item for item in repository.choices.items() if item[0] in repository.entries)
    owned = [(tenant, entry) for tenant in server.tenants for _, entry in sorted(uploads.entries(tenant).items())]
    lines = {
        "restored uploads": [f"{entry.name} ({tenant.name})" for tenant, entry in owned if entry.serving],
        "restored an admin's config of": [name for name, choice in choices if choice.config is not None],
        "pinned": [f"{name} (version {choice.pinned})" for name, choice in choices if choice.pinned is not None],
        "left unloaded": [name for name, choice in choices if choice.unloaded],
        "kept for tenants that are not configured": [f"{name} ({tenant})" for tenant, name in sorted(uploads.dormant)],
    }
    yield f"  state   {state_dir}"
    yield from (f"          {what}: {_listed(names)}" for what, names in lines.items() if names)
    if tenants_with_usage:
        yield f"          restored the usage of {tenants_with_usage} tenant{'s' * (tenants_with_usage > 1)}"
    yield from _failures([f"{error} ({tenant.name})" for tenant, entry in owned for error in entry.failures.values()])


def banner(
    server: ServerState, http_address: str, grpc_address: str, state_dir: Path | None, tenants_with_usage: int
) -> str:
    secure = "s" if server.settings.tls_cert else ""
    entries = [entry for _, entry in sorted(server.models.repository.entries.items())]
    states = [state for entry in entries for state in entry.states()]
    models = [version.known for entry in entries for version in entry.serving.values() if version.known]
    on_host = server.workers.host_fallback.reasons if server.workers.host_fallback else {}
    tenants = [tenant.name for tenant in server.tenants]
    key = "" if ANONYMOUS in tenants else ' -H "Authorization: Bearer $TENSORPIER_KEY"'
    ready = list(dict.fromkeys(state["name"] for state in states if state["state"] == "READY"))
    user_ops = [op.name for op in server.ops if isinstance(op, ServedUserOp)]
    if server.settings.example and not server.settings.model.get(example.NAME, ModelTable()).source:
        route, request = f"/v2/models/{example.NAME}/infer", json.dumps(example.REQUEST)
    else:
        route, request = "/v1/ops/topk/run", json.dumps(_TOPK_REQUEST)
    return "\n".join(
        [
            f"tensorpier {__version__} is ready",
            f"  HTTP    http{secure}://{http_address}  (a live view at /, OpenAPI at /docs)",
            f"  gRPC    grpc{secure}://{grpc_address}",
            *(
                f"  device  {each.device.name}, {each.device.threads} threads"
                for each in server.workers.device_contexts
            ),
            *(f"  note    {kind.title} models run on the host worker's CPU: {why}" for kind, why in on_host.items()),
            f"  models  {_listed(ready)}",
            *_failures(
                [state["reason"] for state in states if state["state"] != "READY" and state["reason"] != UNLOADED]
            ),
            *batching_notes(models),
            f"  ops     {len(server.ops) - len(user_ops)} built in"
            + "".join(f", {name}" for name in user_ops)
            + "; and ONNX's, as onnx.NAME",
            *(f"  failed  {reason}" for reason in server.ops.unavailable.values()),
            f"  callers {_listed(tenants)}",
            *_restored(server, state_dir, tenants_with_usage),
            "Try it:",
            f"  curl http{secure}://{http_address}{route}{key} -d '{request}'",
        ]
    )
