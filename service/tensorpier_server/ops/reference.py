"""Writes docs/op-reference.md from the ops' declarations: `make reference`."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorpier.protocol.documents import OpParam, OpTensor
from tensorpier_server.ops import bmcpu, nn
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.op import Op

_INTRODUCTION = """# Op reference

`make reference` generates this page from the ops' declarations. [Ops](ops.md) has the rules that they all share.
An offset is a param's place in the op's C struct, in bytes; an extra is not in the struct. A default of null is worked
out from the other arguments.

| An input marked | Takes | The op works in |
| --- | --- | --- |
| real | FP16, BF16, FP32, FP64 or any integer type | FP32. A finite value beyond FP32's range is refused |
| pixel | those, or BOOL | FP32 |
| number | floats or integers | the type that came |
| float | FP16, BF16 or FP32; FP64 counts as FP32 | FP32, and returns the type that came |
| number or FP8, bool or number | what they say | the type that came |
| integer | any of the eight integer types | the exact value, which is checked for range |
| mask | BOOL, or any number | set wherever it is not zero; NaN is set |
| fixed-width, any | every element type; only "any" includes strings | its bits |
"""
_FAMILIES = (*nn.FAMILIES, *bmcpu.FAMILIES)
_POSITION = re.compile(r"\.\d+\.")


def page() -> str:
    families = {str(family.__doc__).rstrip("."): _by_name(family.DEFINITIONS) for family in _FAMILIES}
    index = [[title, ", ".join(f"[{op.name}](#{op.name})" for op in ops)] for title, ops in families.items()]
    blocks = [_INTRODUCTION.rstrip(), _table(["Family", "Ops"], index)]
    for title, ops in families.items():
        blocks += [f"## {title}", *(block for op in ops for block in _entry(op))]
    return "\n\n".join(blocks)


def _by_name(definitions: Sequence[OpDefinition[Any]]) -> list[Op]:
    return sorted(map(Op, definitions), key=lambda op: op.name)


def _entry(op: Op) -> Iterator[str]:
    schema, definition = op.schema(), op.definition
    yield f"### {op.name}"
    in_bmcpu = op.number is not None
    kind = f"Op {op.number}, with a struct of {schema['struct_size']} bytes" if in_bmcpu else "A device op"
    yield f"{kind}. {schema['summary']}"
    tensors = [_tensor_row("input", tensor) for tensor in schema["inputs"]]
    yield _table(["Tensor", "Role", "Meaning"], tensors + [_tensor_row("output", each) for each in schema["outputs"]])
    if schema["params"]:
        header, *rows = (
            row if in_bmcpu else row[:3] + row[4:]
            for row in [["Param", "Type", "Default", "Offset", "Meaning"], *_param_rows(schema["params"])]
        )
        yield _table(header, rows)
    if definition.notes:
        yield "\n".join(f"- {note}" for note in definition.notes)
    if definition.differences:
        yield "Unlike the vendor's library:"
        yield "\n".join(f"- {difference}" for difference in definition.differences)


def _tensor_row(role: str, tensor: OpTensor) -> list[str]:
    words = ["optional" * tensor["optional"], "repeated" * tensor.get("repeated", False), tensor.get("accepts"), role]
    return [f"`{tensor['name']}`", " ".join(filter(None, words)), tensor["summary"]]


def _param_rows(params: Sequence[OpParam]) -> list[list[str]]:
    """The members of an array of structs share a row."""
    alike: dict[str, list[OpParam]] = {}
    for param in params:
        alike.setdefault(_POSITION.sub(".N.", param["name"]), []).append(param)
    return [_param_row(name, members) for name, members in alike.items()]


def _param_row(name: str, members: Sequence[OpParam]) -> list[str]:
    param = members[0]
    kind = param["type"]
    if "choices" in param:
        kind = ", ".join(f"{number} {choice}" for choice, number in param["choices"].items())
    kind += "".join(f", {sign} {param.get(end)}" for end, sign in (("minimum", "≥"), ("maximum", "≤")) if end in param)
    default = "required" if param["required"] else json.dumps(param["default"])
    offsets = ", ".join(str(member.get("offset", "extra")) for member in members)
    return [f"`{name}`", kind, default, offsets, param["summary"]]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    print(page())
