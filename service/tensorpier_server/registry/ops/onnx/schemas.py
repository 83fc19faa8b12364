"""Which of ONNX's operators are ops, at which opset, and their schemas as clients see them."""

import difflib
import re
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema as Operator

from tensorpier.protocol import documents
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.op_call import ONNX_PREFIX

OPSET = 24
GRAPH = "Graph"  # our own op, which runs its param `body`
_ML, _ML_OPSET = "ai.onnx.ml", 5
# ONNX Runtime has no kernel for their versions of opset 22, which only add BF16.
_AT_OPSET_21 = re.compile(r"Bernoulli|GlobalLpPool|MaxRoiPool|Multinomial|Random.*|RoiAlign")
_NOT_ON_TENSORS = re.compile(r"Optional.*|.*Sequence(?<!ReverseSequence)|Sequence.*|.*Map|DictVectorizer")
_FIRST_SENTENCE = re.compile(r".{,200}?(?<!e\.g)(?<!i\.e)\.(?= |$)|.{,200}")
_Option = Operator.FormalParameterOption

_OURS = [
    documents.OpParam(name="outputs", summary="How many outputs to return.", type="int", required=False),
    documents.OpParam(name="absent", summary="The positions of inputs that are left out.", type="ints", required=False),
]


@cache
def _versions() -> dict[str, list[Operator]]:
    """By name in lower case, oldest first."""
    found: dict[str, list[Operator]] = {}
    for each in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: each.since_version):
        if each.domain in ("", _ML) and not _NOT_ON_TENSORS.fullmatch(each.name):
            found.setdefault(each.name.lower(), []).append(each)
    return found


@cache
def names() -> dict[str, str]:
    """Each op's name, by the same in lower case."""
    own = [GRAPH, *(versions[0].name for versions in _versions().values())]
    return {ONNX_PREFIX + name.lower(): ONNX_PREFIX + name for name in sorted(own)}


def find(name: str) -> str:
    """The operator that an op's name, in any letter case, stands for."""
    if found := names().get(name.lower()):
        return found.removeprefix(ONNX_PREFIX)
    similar = [names()[each] for each in difflib.get_close_matches(name[:100].lower(), names(), cutoff=0.8)]
    hint = f"did you mean {' or '.join(similar)}?" if similar else "ONNX has no such operator on plain tensors"
    raise Cause.UNKNOWN_OP.error(f"unknown op {quoted(name)}; {hint}")


def domain_of(op: str) -> str:
    return "" if op == GRAPH else _versions()[op.lower()][0].domain


@cache
def default_opset(op: str) -> int:
    """The usual one or, for an operator that it lacks, the nearest that has it."""
    if op == GRAPH:
        return OPSET
    versions = _versions()[op.lower()]
    usual = _ML_OPSET if versions[0].domain else 21 if _AT_OPSET_21.fullmatch(op) else OPSET
    known = [each for each in versions if each.since_version <= usual]
    if not known:
        return versions[0].since_version
    return known[-1].since_version - 1 if known[-1].deprecated else usual


def version_at(op: str, opset: int) -> Operator:
    known = [each for each in _versions()[op.lower()] if each.since_version <= opset]
    if not known or known[-1].deprecated:
        raise Cause.NOT_OFFERED.error(f"opset {opset} does not have it; opset {default_opset(op)} does")
    return known[-1]


def opsets_of(domain: str) -> range:
    """ONNX Runtime runs none before 7."""
    return range(1, onnx.defs.onnx_ml_opset_version() + 1) if domain else range(7, onnx.defs.onnx_opset_version() + 1)


def describe(op: str) -> documents.OpSchema:
    opset = documents.OpParam(
        name="opset", summary="The opset that defines it.", type="int", required=False, default=default_opset(op)
    )
    if op == GRAPH:
        return documents.OpSchema(
            name=ONNX_PREFIX + op,
            summary="Runs steps of ONNX's operators as one graph.",
            inputs=[{"name": "arguments", "summary": "Those of the body.", "optional": True, "repeated": True}],
            outputs=[{"name": "outputs", "summary": "Those of the body.", "optional": False, "repeated": True}],
            params=[{"name": "body", "summary": "The steps.", "type": "graph", "required": True}, opset],
        )
    version = version_at(op, default_opset(op))
    return documents.OpSchema(
        name=ONNX_PREFIX + op,
        summary=_summary(version.doc),
        inputs=list(map(_tensor, version.inputs)),
        outputs=list(map(_tensor, version.outputs)),
        params=[*map(_param, version.attributes.values()), opset, *_OURS],
    )


def _summary(text: str | None) -> str:
    found = _FIRST_SENTENCE.match(" ".join((text or "").split()))
    return found[0] if found else ""


def _tensor(formal: Any) -> documents.OpTensor:
    tensor = documents.OpTensor(
        name=formal.name, summary=_summary(formal.description), optional=formal.option == _Option.Optional
    )
    if formal.option == _Option.Variadic:
        tensor["repeated"] = True
    return tensor


def _param(attribute: Any) -> documents.OpParam:
    param = documents.OpParam(
        name=attribute.name,
        summary=_summary(attribute.description),
        type=attribute.type.name.lower(),
        required=attribute.required,
    )
    if attribute.default_value.type:
        param["default"] = _as_text(onnx.helper.get_attribute_value(attribute.default_value))
    return param


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.decode() if isinstance(value, bytes) else value
