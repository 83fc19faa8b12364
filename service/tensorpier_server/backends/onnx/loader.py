"""Loads an ONNX file, and describes it to the server."""

import posixpath

import onnxruntime

from tensorpier.protocol.errors import Cause, quoted
from tensorpier_server.backends.onnx.providers import provider_for
from tensorpier_server.backends.onnx.rows import RowVerdict, prove_rows
from tensorpier_server.backends.onnx.runner import OnnxRunner
from tensorpier_server.spec import onnx_outline
from tensorpier_server.spec.description import Description, require_unchanged
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile, ModelOptions
from tensorpier_server.spec.runners import Runner


def check_device(device: Device) -> None:
    provider_for(device).require_installed(device, onnxruntime.get_available_providers())


def load(file: ModelFile, options: ModelOptions, device: Device) -> tuple[Runner, Description]:
    require_unchanged(file.path, file.fingerprint)
    outline = onnx_outline.read_outline(file.path)
    external = onnx_outline.external_files(outline)
    if file.uploaded_weights is not None:
        _confine({posixpath.normpath(name) for name in external}, file.uploaded_weights)
    scalars = {
        value.name
        for value in (*outline.graph.input, *outline.graph.output)
        if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
    }
    runner = OnnxRunner(file.path, external, file.size, device, scalars)
    proof = prove_rows(outline)
    return runner, Description(
        runner.signature,
        proof.verdict is RowVerdict.INDEPENDENT,
        proof.verdict is RowVerdict.MIXED,
        proof.reason,
        file.backend,
        {"execution_provider": runner.provider.name},
    )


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
