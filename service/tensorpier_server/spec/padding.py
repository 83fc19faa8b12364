"""The parameters `pad_inputs` and `trim_outputs`, by which a model's config opts in to padding."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Shape
from tensorpier_server.spec.config_tensors import Link, Links
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.jobs import LENGTH, NOT_LENGTH, Padding
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.shape_rules import InputAxis, OutputSize
from tensorpier_server.spec.signature import FREE, TensorSpec


def padding_for(description: Description, options: ModelOptions) -> Padding | None:
    """Under the names that clients use. What the model's graph shows of an output outweighs what is said of it."""
    signature, links, rules = description.signature, description.links or Links({}, {}), description.shape_rules
    if not (pad_values := padded_inputs(options)):
        return None
    inputs = {
        name: _pad_value(_named("pad_inputs", name, signature.inputs, slice(1, 2)), value)
        for name, value in pad_values.items()
    }
    listed = [
        _named("trim_outputs", name, signature.outputs, slice(1, None)).name
        for name in _items(options.trim_outputs or "")
    ]
    padded = [links.inputs.get(name, Link(name, None)) for name in inputs]
    traced = (rules.output_sizes or {}) if rules is not None and not any(link.reshape for link in padded) else {}
    lengths, outputs = {(link.own_name, 1) for link in padded}, {}
    for name, spec in signature.outputs.items():
        own_name, reshape = links.outputs.get(name, (name, None))
        is_listed = None if options.trim_outputs is None else name in listed
        if (shape := _shape(spec, None if reshape else traced.get(own_name), lengths, is_listed)) is not None:
            outputs[name] = shape
    return Padding(inputs, outputs)


def padded_inputs(options: ModelOptions) -> dict[str, str]:
    """Their names, each with the text of its pad value."""
    items = (item.partition("=") for item in _items(options.pad_inputs))
    return {name.strip(): value.strip() or "0" for name, _, value in items}


def _shape(
    spec: TensorSpec, traced: Sequence[OutputSize | None] | None, lengths: set[InputAxis], is_listed: bool | None
) -> Shape | None:
    """An output's entry in `Padding.outputs`, or None. `is_listed` is None without a `trim_outputs`."""
    if traced is None:
        if spec.shape is None:
            return None if is_listed is None else (FREE, LENGTH) if is_listed else ()
        traced = [None] * len(spec.shape)
    declared = spec.shape if spec.shape is not None and len(spec.shape) == len(traced) else (FREE,) * len(traced)
    shape: list[int | None] = [FREE]
    for size, stated in zip(traced[1:], declared[1:], strict=True):
        if size is not None and lengths & size.equals:
            shape.append(LENGTH)
        elif size is not None and not lengths & size.depends_on:
            shape.append(FREE)
        elif stated != FREE and size is None:
            shape.append(stated)
        elif is_listed:  # the first axis that is in doubt is the length, and no other may look like it
            shape.append(NOT_LENGTH if LENGTH in shape else LENGTH)
        else:
            shape.append(FREE if is_listed is not None and size is None else None)
    known = tuple(size for size in shape if size is not None)
    return known if len(known) == len(shape) else None


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _named(parameter: str, name: str, specs: Mapping[str, TensorSpec], axes: slice) -> TensorSpec:
    """The tensor of this name, which must be free on one of these axes."""
    fitting = {spec.name: spec for spec in specs.values() if spec.shape is None or FREE in spec.shape[axes]}
    if name not in fitting:
        choices, axis = ", ".join(map(repr, fitting)) or "none", "second axis" if axes.stop else "axis after the first"
        raise Cause.BAD_REQUEST.error(f"{parameter} names {quoted(name)}; those with a free {axis} are: {choices}")
    return fitting[name]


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
