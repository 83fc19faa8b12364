"""`model_warmup`: made-up requests that a worker runs before it reports a model as loaded."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier.protocol.tensors import Array, Shape, element_count, from_raw, string_count
from tensorpier_server.devices.driver import Stream
from tensorpier_server.spec.config_tensors import Listing
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import Sample, SampleInput
from tensorpier_server.spec.prepack_cache import PrepackCache
from tensorpier_server.spec.runners import Runner, Scope, time_limit
from tensorpier_server.spec.signature import Signature
from tensorpier_server.spec.tensors import DeviceTensors

_DATA_FOLDER = "warmup"


class Warmup(NamedTuple):
    """A model's warm-up samples, and the limits that they run under."""

    samples: Sequence[Sample]
    listing: Listing
    max_run_seconds: float

    def run(self, runner: Runner, signature: Signature, device: Device, stream: Stream) -> None:
        for sample in self.samples:
            try:
                inputs: DeviceTensors = signature.check_inputs("the model", self._inputs(sample, signature, device))
                if runner.on_device:
                    inputs = {name: stream.upload(array) for name, array in inputs.items()}
                for _ in range(sample.runs):
                    self._run_once(runner, inputs, tuple(signature.outputs), stream)
            except OdlaError as failure:
                raise failure.cause.error(f"{sample.label} failed: {failure}") from None
        runner.trim()  # an idle model keeps no working memory

    def _inputs(self, sample: Sample, signature: Signature, device: Device) -> list[tuple[str, Array]]:
        arrays, size = [], 0
        for given in sample.inputs:
            label, spec = f"input {quoted(given.name)}", signature.inputs.get(given.name)
            if spec is None:
                raise signature.wrong_input("the model", given.name, "is unknown")
            element = given.element or spec.element
            shape = (sample.rows,) * self.listing.leaves_out_rows(given.dims, spec.shape) + given.dims
            count = (string_count if element is ElementType.BYTES else element_count)(label, shape)
            size += max(count * element.dtype.itemsize, _size_of(given.file))
            if size > device.run_memory:
                raise Cause.TOO_LARGE.error(
                    f"its inputs are at least {size} bytes, over the limit of {device.run_memory} (run_memory)"
                )
            arrays.append((given.name, _filled(label, given, element, shape)))
        return arrays

    def _run_once(self, runner: Runner, inputs: DeviceTensors, outputs: tuple[str, ...], stream: Stream) -> None:
        try:
            with time_limit(self.max_run_seconds) as interrupt:
                runner.run(inputs, outputs, None, scope := Scope(interrupt, np.empty, PrepackCache()))
                stream.record().synchronize()
            scope.verify()
        except OdlaError:
            if not interrupt.requested:
                raise
            raise Cause.TIMEOUT.error(
                f"a run was stopped at the limit of {self.max_run_seconds:g} seconds (max_run_seconds)"
            ) from None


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
