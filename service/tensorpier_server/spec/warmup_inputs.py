"""The inputs of a `model_warmup` sample."""

import math
from pathlib import Path

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, quoted
from tensorpier.protocol.tensors import Array, Shape, element_count, from_raw, string_count
from tensorpier_server.spec.config_tensors import Listing
from tensorpier_server.spec.load_specs import Sample, SampleInput
from tensorpier_server.spec.signature import Signature

_DATA_FOLDER = "warmup"


def inputs_of(sample: Sample, listing: Listing, signature: Signature, run_memory: int) -> list[tuple[str, Array]]:
    arrays, size = [], 0
    for given in sample.inputs:
        label, spec = f"input {quoted(given.name)}", signature.inputs.get(given.name)
        if spec is None:
            raise signature.wrong_input("the model", given.name, "is unknown")
        element = given.element or spec.element
        shape = (sample.rows,) * listing.leaves_out_rows(given.dims, spec.shape) + given.dims
        count = (string_count if element is ElementType.BYTES else element_count)(label, shape)
        size += max(count * element.dtype.itemsize, _size_of(given.file))
        if size > run_memory:
            raise Cause.TOO_LARGE.error(
                f"its inputs are at least {size} bytes, over the limit of {run_memory} (run_memory)"
            )
        arrays.append((given.name, _filled(label, given, element, shape)))
    return arrays


def _size_of(file: Path | None) -> int:
    return file.stat().st_size if file is not None and file.is_file() else 0


def _filled(label: str, given: SampleInput, element: ElementType, shape: Shape) -> Array:
    if given.file is not None:
        return _from_file(f"{label} in {_DATA_FOLDER}/{given.file.name}", given.file, element, given.dims, shape)
    if element is ElementType.BYTES:
        return np.full(shape, b"", np.object_)
    if not given.random:
        return np.zeros(shape, element.dtype)
    # Integers are often indices, so they are only ever 0 or 1.
    whole = element.dtype.kind in "iub"
    draws = np.random.default_rng(0).integers(2 if whole else 256, size=shape, dtype=np.uint8).astype(element.dtype)
    if not whole:
        draws /= np.array(256, element.dtype)
    return draws


def _from_file(label: str, file: Path, element: ElementType, row: Shape, shape: Shape) -> Array:
    """The file holds one row, which is repeated, or all of them."""
    try:
        raw = file.read_bytes()
    except OSError as failure:
        raise Cause.BAD_REQUEST.error(f"{label} cannot be read: {failure.strerror}") from None
    if element is not ElementType.BYTES:
        if len(raw) == math.prod(shape) * element.dtype.itemsize:
            return from_raw(label, element, shape, raw)
        raw = raw[: math.prod(row) * element.dtype.itemsize]  # as in Triton, it may be longer
    return np.broadcast_to(from_raw(label, element, row, raw), shape).copy()
