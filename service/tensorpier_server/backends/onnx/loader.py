"""Loads an ONNX file, and describes it to the server."""

import logging
import posixpath

import onnxruntime

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.backends.onnx import adapting, ort_format, precision, tuning
from tensorpier_server.backends.onnx.providers import provider_for
from tensorpier_server.backends.onnx.rows import output_sizes, prove_rows
from tensorpier_server.backends.onnx.runner import OnnxRunner
from tensorpier_server.backends.onnx.source import ModelSource
from tensorpier_server.spec import onnx_outline
from tensorpier_server.spec.description import Description
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.file_formats import Format, format_of
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.padding import padded_inputs
from tensorpier_server.spec.runners import Runner
from tensorpier_server.spec.shape_rules import ShapeRules

log = logging.getLogger(__name__)


def check_device(device: Device) -> None:
    provider_for(device).require_installed(device, onnxruntime.get_available_providers())


def load(file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]:
    owner = None
    if format_of(file.path) is Format.ORT:
        file, owner = ort_format.as_onnx(file, options.op_libraries, device)
    outline = onnx_outline.read_outline(file.path)
    is_upload = file.uploaded_weights is not None
    if file.uploaded_weights is not None:
        _confine({posixpath.normpath(name) for name in onnx_outline.external_files(outline)}, file.uploaded_weights)
    labels = adapting.class_labels(outline)
    listed = frozenset(each.name for each in options.listing.inputs)
    source = ModelSource.of(file, outline)._replace(overrides=listed, op_libraries=options.op_libraries, owner=owner)
    runner = OnnxRunner(source, device, {})
    if device.is_accelerator:
        log.info("%s runs on %s with %s", options.label, device.name, runner.provider.name)
    if options.compile:
        log.warning("compile does not apply to %s: ONNX Runtime optimises a model as it loads it", options.label)
    if not is_upload:
        runner = tuning.fastest(runner, options, device)
    elif options.precision:  # converting and checking it would take time and disk outside the tenant's limits
        log.warning("precision does not apply to %s, which is an upload; convert it beforehand", options.label)
    proof = prove_rows(outline)
    sizes = output_sizes(outline, proof.equal_axes, padded) if (padded := padded_inputs(options)) else {}
    description = Description(
        runner.signature,
        proof.verdict,
        proof.reason,
        file.backend,
        {"execution_provider": runner.provider.name},
        ShapeRules((), (), 0, None, (), proof.equal_axes, sizes) if proof.equal_axes or sizes else None,
        loaded_bytes=runner.source.size + precision.widened_bytes(outline, device),
        labels=labels,
        overrides=runner.overrides,
    )
    if options.cuda_graphs and runner.provider.takes_stream:
        from tensorpier_server.backends.onnx import graphs

        if (obstacle := graphs.obstacle(runner, device)) is None:
            return graphs.GraphRunner(runner, description, options, device), description
        log.info("%s runs without CUDA graphs: %s", options.label, obstacle)
    return runner, description


def _confine(named: set[str], uploaded: frozenset[str]) -> None:
    if outside := named - uploaded:
        raise Cause.BAD_REQUEST.error(
            f"it names the external data {quoted(min(outside))}, which is outside the upload; "
            "upload a folder that holds the model and its weights"
        )
    if unused := uploaded - named:
        raise Cause.BAD_REQUEST.error(
            f"{quoted(min(unused))} is not a model, its config, its labels or weights that it names"
        )
