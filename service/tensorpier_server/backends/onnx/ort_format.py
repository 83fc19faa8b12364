"""Turns a file in ONNX Runtime's own format back into ONNX, so that it gets the guards and the row proof too."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.onnx import errors, sessions
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile


def as_onnx(file: ModelFile, op_libraries: Sequence[str], device: Device) -> tuple[ModelFile, object]:
    """The converted file, which lasts for as long as the second result does."""
    if file.uploaded_weights is not None:  # nothing has checked that format's parser against hostile files
        raise Cause.BAD_REQUEST.error(f"{file.path.name} is in the .ort format, but only ONNX can be uploaded")
    # It has no name, so a worker that is killed leaves nothing behind.
    converted = tempfile.TemporaryFile()  # noqa: SIM115
    options = sessions.session_options(1, op_libraries, "ORT")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.optimized_model_filepath = str(path := Path(f"/proc/{os.getpid()}/fd/{converted.fileno()}"))
    try:
        onnxruntime.InferenceSession(file.path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except errors.RUNTIME_ERRORS as failure:
        converted.close()
        raise errors.of_a_load(failure, device) from None
    return file._replace(path=path), converted
