"""The parameters `pad_inputs` and `trim_outputs`, by which a model's config opts in to padding."""

from collections.abc import Mapping

import numpy as np

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.spec.jobs import Padding
from tensorpier_server.spec.signature import FREE, Signature, TensorSpec


def padding_for(signature: Signature, pad_inputs: str, trim_outputs: str | None) -> Padding | None:
    if not _items(pad_inputs):
        return None
    inputs = {}
    for item in _items(pad_inputs):
        name, _, value = (part.strip() for part in item.partition("="))
        inputs[name] = _pad_value(_with_length("pad_inputs", name, signature.inputs), value or "0")
    if trim_outputs is None:
        return Padding(inputs, frozenset(name for name, spec in signature.outputs.items() if _has_length(spec)))
    trimmed = [_with_length("trim_outputs", name, signature.outputs).name for name in _items(trim_outputs)]
    return Padding(inputs, frozenset(trimmed))


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _has_length(spec: TensorSpec) -> bool:
    return spec.shape is None or spec.shape[1:2] == (FREE,)


def _with_length(parameter: str, name: str, specs: Mapping[str, TensorSpec]) -> TensorSpec:
    if name not in specs or not _has_length(specs[name]):
        choices = ", ".join(repr(spec.name) for spec in specs.values() if _has_length(spec)) or "none"
        raise Cause.BAD_REQUEST.error(f"{parameter} names {quoted(name)}; those with a free second axis are: {choices}")
    return specs[name]


def _pad_value(spec: TensorSpec, text: str) -> float:
    dtype = spec.element.dtype
    try:
        value = int(text) if dtype.kind in "iub" else float(text)
        if not dtype.hasobject:
            np.array(value, dtype)
            return value
    except (ValueError, OverflowError):
        pass
    raise Cause.BAD_REQUEST.error(f"pad_inputs: {spec.name!r} is {spec.element.name}, and cannot hold {quoted(text)}")
