"""The options for a session that opens a model."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.onnx.errors import RUNTIME_ERRORS
from tensorpier_server.common.onnx_sessions import base_options


def session_options(threads: int, op_libraries: Sequence[str], file_format: Literal["ONNX", "ORT"] = "ONNX") -> Any:
    options = base_options(threads)
    # Otherwise a file's name would choose the parser.
    options.add_session_config_entry("session.load_model_format", file_format)
    for library in op_libraries:
        try:
            options.register_custom_ops_library(library)
        except RUNTIME_ERRORS as failure:
            raise Cause.LIBRARY_FAILED.error(f"its op library {library!r} cannot be loaded: {failure}") from None
    return options
