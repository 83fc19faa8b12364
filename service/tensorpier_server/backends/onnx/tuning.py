"""Chooses the session that serves a model: the fastest form that passes its self-check, or else the plain one."""

import logging
import math
from functools import cache, partial

from tensorpier.protocol.errors import OdlaError
from tensorpier.protocol.tensors import Shape
from tensorpier_server.backends import self_check
from tensorpier_server.backends.onnx import precision
from tensorpier_server.backends.onnx.runner import OnnxRunner
from tensorpier_server.spec.device import Device, FatalDeviceError
from tensorpier_server.spec.load_specs import ModelOptions
from tensorpier_server.spec.runners import time_limit
from tensorpier_server.spec.signature import FREE, TensorSpec
from tensorpier_server.spec.tensors import Tensors

_CONVOLUTIONS = {"Conv", "ConvTranspose"}
# The rows of a probe and the size of its other free axes, tried in turn until the model takes one.
_PROBE_SIZES = ((2, 32), (2, 224), (1, 8), (1, 1))
_PROBE_SHARE = 1 / 16  # of run_memory
_PROBE_SECONDS = 60.0

log = logging.getLogger(__name__)


def fastest(plain: OnnxRunner, options: ModelOptions, device: Device) -> OnnxRunner:
    nhwc = dict(plain.provider.convolution_options) if plain.source.ops & _CONVOLUTIONS else {}
    forms = [(options.precision, nhwc), (options.precision, {})] if nhwc else [(options.precision, {})]
    if options.precision and nhwc:
        forms.append((None, nhwc))
    seconds = min(options.max_run_seconds, _PROBE_SECONDS)
    probes = cache(partial(_probes, plain, device, seconds))
    specs = (*plain.signature.inputs.values(), *plain.signature.outputs.values())
    for bits, tuning in forms:
        if not bits and not tuning:
            break
        form = " with ".join(filter(None, [(bits or "").upper(), "channels last" * bool(tuning)]))
        try:
            runner = OnnxRunner(
                precision.converted(plain.source, bits, device) if bits else plain.source, device, tuning
            )
            if _types(runner) != _types(plain):
                raise self_check.Mismatch("its inputs or outputs are not the plain model's")
            tolerance = self_check.tolerance(bits, *(spec.element for spec in specs))
            error = self_check.check(partial(_run, runner, seconds), partial(_run, plain, seconds), probes(), tolerance)
        except FatalDeviceError:
            raise
        except Exception as failure:
            log.warning("%s does not run in %s: %r", options.label, form, str(failure))
            plain.trim()
        else:
            log.info("%s runs in %s, within %.1g of the plain model", options.label, form, error)
            runner.signature = plain.signature  # conversion may have inferred more of its shapes
            runner.trim()
            return runner
    return plain


def _types(runner: OnnxRunner) -> list[object]:
    specs = (*runner.signature.inputs.values(), *runner.signature.outputs.values())
    return [spec._replace(shape=None) for spec in specs]


def _run(runner: OnnxRunner, seconds: float, inputs: Tensors) -> Tensors:
    with time_limit(seconds) as interrupt:
        return runner.run_on_host(inputs, tuple(runner.signature.outputs), interrupt)


def _probes(plain: OnnxRunner, device: Device, seconds: float) -> list[Tensors]:
    """An ONNX file does not say what sizes its free axes may have, so this tries a few."""
    reason = "they would be too large"
    specs = {name: spec for name, spec in plain.signature.inputs.items() if name not in plain.overrides}
    for rows, size in _PROBE_SIZES:
        shapes = {name: _shape(spec, rows, size) for name, spec in specs.items()}
        taken = sum(math.prod(shape) * specs[name].element.dtype.itemsize for name, shape in shapes.items())
        if taken > _PROBE_SHARE * device.run_memory:
            continue
        probes = [self_check.probe(plain.signature, shapes, seed) for seed in (0, 1)]
        try:
            _run(plain, seconds, probes[0])
        except OdlaError as failure:
            reason = str(failure)
        else:
            return probes
    raise self_check.Mismatch(f"there are no probe inputs to check it on: {reason}")


def _shape(spec: TensorSpec, rows: int, size: int) -> Shape:
    dims = (FREE, FREE) if spec.shape is None else spec.shape
    # Exporters often leave an image's channels free.
    guesses = (rows, 3 if len(dims) == 4 else size, *[size] * len(dims))
    return tuple(guess if dim == FREE else dim for dim, guess in zip(dims, guesses, strict=False))
