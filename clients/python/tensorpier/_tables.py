"""How the `tensorpier` command lays out models, ops and usage."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorpier.protocol.documents import (
    PINNED,
    ModelMetadata,
    ModelState,
    OpSchema,
    TenantUsage,
    TensorMetadata,
    UsageReport,
)
from tensorpier.protocol.op_call import is_onnx


def print_models(models: Iterable[tuple[ModelState, ModelMetadata | None]]) -> None:
    rows = []
    for state, metadata in models:
        details, version = state["reason"], state["version"]
        if details == PINNED:
            version += f" ({PINNED})"
        if metadata is not None:
            details = "\n".join([*_tensors("in ", metadata["inputs"]), *_tensors("out", metadata["outputs"])])
        rows.append([state["name"], version, state["state"], details])
    _print_table(["model", "version", "state", "details"], rows)


def print_ops(schemas: Iterable[OpSchema]) -> None:
    schemas = list(schemas)
    own = [op for op in schemas if not is_onnx(op["name"])]
    _print_table(["op", "number", "summary"], [[op["name"], op.get("number", ""), op["summary"]] for op in own])
    if len(own) < len(schemas):
        print(f"and {len(schemas) - len(own)} of ONNX's, such as onnx.Add; name one to see it, or use --json")


def print_op(op: OpSchema) -> None:
    rows = [
        [role, tensor["name"], "optional" if tensor["optional"] else "", tensor["summary"]]
        for role, tensors in (("input", op["inputs"]), ("output", op["outputs"]))
        for tensor in tensors
    ]
    for param in op["params"]:
        default = "required" if param["required"] else f"= {json.dumps(param.get('default'))}"
        choices = "".join(f"\n{number} {choice}" for choice, number in param.get("choices", {}).items())
        rows.append(["param", param["name"], f"{param['type']} {default}{choices}", param["summary"]])
    print(f"{op['name']}: {op['summary']}")
    _print_table(["", "name", "type", "meaning"], rows)


def print_usage(tenants: Sequence[UsageReport]) -> None:
    columns = ["tenant", "requests", "failed", "device", "waited", "tokens", "memory", "holds"]
    _print_table(columns, map(_usage_row, tenants))
    periods: dict[tuple[str | None, str | None], list[str]] = {}
    for used in tenants:
        periods.setdefault((used["since"], used["until"]), []).append(used["tenant"])
    for (since, until), names in periods.items():
        if since or until:
            whose = f", for {', '.join(names)}" if len(periods) > 1 else ""
            print(f"from {since or 'the start'} until {until or 'now'}{whose}")


def _usage_row(used: TenantUsage) -> list[object]:
    memory = "/".join(
        f"{size / 2**20:.1f}" for size in (used["memory_bytes"], used["memory_quota"]) if size is not None
    )
    holds = [
        f"tensors: {used['tensors']}",
        *(f"upload: {model}" for model in used["uploads"]),
        *(f"quarantined: {target}" for target in used["quarantined"]),
    ]
    seconds = [f"{spent:.2f} s" for spent in (used["device_seconds"], used["queue_seconds"])]
    prompt, generated = used["prompt_tokens"], used["generated_tokens"]
    tokens = f"{prompt} in\n{generated} out" if prompt or generated else 0
    return [used["tenant"], used["requests"], used["failures"], *seconds, tokens, f"{memory} MiB", "\n".join(holds)]


def _tensors(role: str, specs: Iterable[TensorMetadata]) -> list[str]:
    return [f"{role} {spec['name']} {spec['datatype']} {spec['shape']}" for spec in specs]


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column != columns[-1])
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # Text, so that a name is never read as markup
    Console().print(table)
