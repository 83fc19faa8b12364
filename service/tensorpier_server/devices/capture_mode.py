"""Keeps a thread's CUDA calls working while another thread captures a graph."""

import contextlib
import ctypes
import os

_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def ignore_other_threads_captures() -> None:
    """ONNX Runtime captures in CUDA's global mode. Meanwhile, any thread that has not called this would fail, and
    break the capture, if it allocated device memory or waited for an event. It does nothing unless CUDA is in use."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_THREAD_LOCAL)))
