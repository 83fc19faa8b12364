"""Inputs that usual models accept, made up from their metadata."""

import json
import math
import re
from collections.abc import Iterable, Sequence, Set
from typing import Annotated

import numpy as np
import typer

from tensorpier._array_files import name_arrays
from tensorpier.protocol import text
from tensorpier.protocol.documents import TensorMetadata
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array, Shape

_DEFAULT_LENGTH, _DEFAULT_SIDE = 32, 224
_MOST_BYTES = 2**30
_SENTENCE = b"a few plain words stand in for a real sentence"
# Every answer has one length, so that every request is the same work.
_SAMPLING = json.dumps({"max_tokens": _DEFAULT_LENGTH, "ignore_eos": True}).encode()

Batch = Annotated[
    int | None, typer.Option("--batch", "--batch-size", "-b", min=1, help="A free first dimension; 1 by default.")
]
Length = Annotated[
    int | None,
    typer.Option(min=1, help=f"Other free dimensions; {_DEFAULT_LENGTH} by default, or {_DEFAULT_SIDE} in an image."),
]
Shapes = Annotated[list[str] | None, typer.Option(help="NAME=1,128: a made-up input's shape; may be repeated.")]


def _parse_shapes(options: Iterable[str], names: Sequence[str]) -> dict[str, Shape]:
    """Reads NAME=1,128, and perf_analyzer's NAME:1,128. A model's only input need not be named."""
    shapes = {}
    for option in options:
        found = re.fullmatch(r"(?:(.+)[=:])?\s*[\[(]?((?:\d+\s*[,xX]\s*)*\d*)[\])]?", option.strip())
        if found is None:
            raise ValueError(f"--shape {option!r} is not of the form NAME=1,128")
        name = names[0] if found[1] is None and len(names) == 1 else (found[1] or "").strip()
        if name not in names:
            raise ValueError(f"--shape {option!r} must name one of the model's inputs: {', '.join(names)}")
        shapes[name] = tuple(map(int, re.findall(r"\d+", found[2])))
    return shapes


def complete_inputs(
    specs: Sequence[TensorMetadata],
    arrays: Sequence[tuple[str | None, Array]],
    shape_options: Iterable[str],
    batch: int | None,
    length: int | None,
) -> dict[str, Array]:
    """The given arrays, and a made-up one for each other input that the model needs."""
    names = [spec["name"] for spec in specs]
    given, shapes = name_arrays(arrays, names), _parse_shapes(shape_options, names)
    if both := given.keys() & shapes.keys():
        raise ValueError(f"input {min(both)!r} comes from a file, so --shape cannot apply to it")
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    unwanted = _alternatives(set(names), known.keys())
    specs = [spec for spec in specs if spec["name"] not in unwanted]
    settled = [(spec["shape"], known[spec["name"]]) for spec in specs if spec["name"] in known]
    wanted = {spec["name"]: spec for spec in specs if spec["name"] not in given}
    unshaped = [spec["shape"] for name, spec in wanted.items() if name not in shapes]
    if batch not in (None, 1) and not any(declared[:1] == [-1] for declared in unshaped):
        raise ValueError("--batch has no effect, as no made-up input has a free first dimension")
    if length is not None and not any(-1 in declared[1:] for declared in unshaped):
        raise ValueError("--length has no effect, as no made-up input has a free dimension after its first")

    chosen = {spec["name"]: _shape(spec, settled, batch, length) for spec in specs} | known
    elements = {name: ElementType.named(spec["datatype"]) for name, spec in wanted.items()}
    widths = {name: len(_SENTENCE) if each.dtype.hasobject else each.dtype.itemsize for name, each in elements.items()}
    size = sum(math.prod(chosen[name]) * widths[name] for name in wanted)
    if size > _MOST_BYTES:
        raise ValueError(f"the made-up inputs would take {size:,} bytes, but the limit is {_MOST_BYTES:,}")
    lengths = (steps for spec in specs if spec["shape"][1:2] == [-1] for steps in chosen[spec["name"]][1:2])
    sequence = next(lengths, 1)
    return {**given, **{name: _values(name.lower(), elements[name], chosen[name], sequence) for name in wanted}}


def _alternatives(declared: Set[str], chosen: Set[str]) -> Set[str]:
    """The inputs to leave out. A Hugging Face model takes its text in one of several forms, and metadata lists all."""
    if not declared >= {text.TEXT_INPUT, text.INPUT_IDS, text.INPUT_LENGTHS}:
        return set()
    prompt = chosen & {text.TEXT_INPUT, text.INPUT_IDS, text.MESSAGES} or {text.TEXT_INPUT}
    return declared - chosen - prompt - {text.SAMPLING_PARAMETERS}


def _shape(
    spec: TensorMetadata, settled: Sequence[tuple[list[int], Shape]], batch: int | None, length: int | None
) -> Shape:
    """Metadata does not name free dimensions. So inputs that are declared alike, as ids and their mask, stay alike."""
    declared = spec["shape"]
    rows = next((shape[0] for other, shape in settled if other[:1] == [-1] and shape), 1)
    usual = next((shape for other, shape in settled if other == declared and len(shape) == len(declared)), None)

    def free(axis: int) -> int:
        if axis == 0:
            return batch or rows
        if spec["name"].lower().startswith("past") and len(declared) >= 4:
            return 0  # a decoder's mask covers its cache too, and fits only an empty one
        if declared[1:] == [-1, -1, -1] and axis == 1 and not usual:
            return 3  # an image's channels
        return length or (usual[axis] if usual else _DEFAULT_SIDE if len(declared) == 4 else _DEFAULT_LENGTH)

    return tuple(free(axis) if size < 0 else size for axis, size in enumerate(declared))


def _values(name: str, element: ElementType, shape: Shape, sequence: int) -> Array:
    dtype, random = element.dtype, np.random.default_rng(0)
    if element is ElementType.BYTES:
        return np.full(shape, _SAMPLING if name == text.SAMPLING_PARAMETERS else _SENTENCE, dtype)
    if "mask" in name:
        return np.ones(shape, dtype)
    if dtype.kind == "b" or dtype.names:
        return np.zeros(shape, dtype)
    if dtype.kind not in "iu":
        return random.random(shape, np.float32).astype(dtype, copy=False)
    if element is ElementType.UINT8:
        return random.integers(0, 256, shape, np.uint8)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    if re.search(r"len(gth)?s?$", name):
        return np.full(shape, min(sequence, np.iinfo(dtype).max), dtype)
    # 1 is in every vocabulary, and serves as a count or a divisor. A table of token types may have just one row.
    return np.full(shape, 0 if "type" in name or "segment" in name else 1, dtype)
