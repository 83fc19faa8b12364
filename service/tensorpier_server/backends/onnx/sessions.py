"""The options that every session of ONNX Runtime gets."""

from collections.abc import Sequence
from typing import Any, Literal

import onnxruntime

from tensorpier.protocol.errors import Cause
from tensorpier_server.backends.onnx.errors import RUNTIME_ERRORS

LOG_ONLY_FATAL = 4  # failures reach the caller; they are not the operator's concern


def session_options(threads: int, op_libraries: Sequence[str], file_format: Literal["ONNX", "ORT"] = "ONNX") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_ONLY_FATAL
    # Threads that spin on between runs would take the cores that the server and its clients need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It would keep a pattern for every shape that it ever saw.
    options.enable_mem_pattern = False
    # Otherwise a file's name would choose the parser.
    options.add_session_config_entry("session.load_model_format", file_format)
    for library in op_libraries:
        try:
            options.register_custom_ops_library(library)
        except RUNTIME_ERRORS as failure:
            raise Cause.LIBRARY_FAILED.error(f"its op library {library!r} cannot be loaded: {failure}") from None
    return options
