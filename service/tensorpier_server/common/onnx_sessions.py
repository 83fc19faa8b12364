"""The options that every session of ONNX Runtime gets, whether it runs a model or an op's kernel."""

from typing import Any

import onnxruntime

LOG_ONLY_FATAL = 4  # failures reach the caller; they are not the operator's concern


def base_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_ONLY_FATAL
    # Threads that spin on between runs would take the cores that the server and its clients need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It would keep a pattern for every shape that it ever saw.
    options.enable_mem_pattern = False
    return options
