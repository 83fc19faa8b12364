"""What one of torch's exceptions says about the device."""

import re

import torch

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.spec.device import CrowdedOutError, FatalDeviceError

# Plug-ins raise a plain RuntimeError for both, and so does the CPU's allocator.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_POISONED = re.compile(r"device-side assert|illegal (memory access|instruction)|launch failure", re.IGNORECASE)
_OVERFLOW = re.compile(r"Storage size calculation overflowed|numel: integer multiplication overflow")
_UNSUITED = re.compile(r"no kernel image is available|PTX was compiled with an unsupported toolchain")
# Before torch 2.8, the device's errors have no class of their own.
_AcceleratorError = getattr(torch, "AcceleratorError", ())


def device_fault(failure: Exception) -> OdlaError | FatalDeviceError | None:
    """Classifies an exception of torch's as a client's error or a fatal one. None if the device is not the cause."""
    if not isinstance(failure, RuntimeError):
        return None
    if isinstance(failure, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(failure)):
        # Not torch's text, which says how much the other tenants hold.
        return CrowdedOutError(Cause.TOO_LARGE, "the device ran out of memory for this request")
    if _POISONED.search(str(failure)):
        return FatalDeviceError(str(failure))
    if _OVERFLOW.search(str(failure)):
        return Cause.TOO_LARGE.error("the run asked for a tensor whose size overflows 64 bits")
    reason, _, _ = str(failure).partition("\n")
    if _UNSUITED.search(reason):
        return Cause.LIBRARY_FAILED.error(f"torch {torch.__version__} is not built for this device: {reason}")
    if isinstance(failure, _AcceleratorError):  # such as a launch that is too large
        return Cause.BAD_REQUEST.error(f"the device refused the work: {reason}")
    return None
