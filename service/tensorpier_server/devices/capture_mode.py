"""Keeps a thread's CUDA calls from failing, and from breaking a capture, while another thread captures a graph."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_LONGEST_CAPTURE_SECONDS = 2.0

# Held around each CUDA graph capture, of which a process can have one at a time, and around whatever waits for the
# whole device, such as creating an ONNX Runtime CUDA session. That would break a capture on another thread.
capture_lock = threading.RLock()


@contextlib.contextmanager
def between_captures() -> Iterator[None]:
    """For freeing device memory, which waits for the whole device. It does not wait out a load that holds the lock."""
    held = capture_lock.acquire(timeout=_LONGEST_CAPTURE_SECONDS)
    try:
        yield
    finally:
        if held:
            capture_lock.release()


def ignore_other_threads_captures() -> None:
    """ONNX Runtime captures in CUDA's global mode. Meanwhile, any thread that has not called this would fail, and
    break the capture, if it allocated device memory or waited for an event. It does nothing unless CUDA is in use."""
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_THREAD_LOCAL)))
