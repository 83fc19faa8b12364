"""A stand-in for `torch_npu` beside the real torch. Its two devices keep their tensors in the host's memory."""

import contextlib
import functools
import time
import types

import torch

MEMORY = 2**30


class Event:
    def __init__(self, enable_timing=False):
        self._timed = enable_timing

    def record(self):
        self._seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        assert self._timed
        return (later._seconds - self._seconds) * 1000


def _on_the_host(make):
    @functools.wraps(make)
    def made(*arguments, device=None, pin_memory=False, **options):
        if device is not None and torch.device(device).type == "npu":
            print(f"a tensor on {device}", flush=True)
            device = "cpu"
        return make(*arguments, device=device, **options)

    return made


npu = types.ModuleType("torch.npu")
npu.is_available = lambda: True
npu.device_count = lambda: 2
npu.get_device_properties = lambda index: types.SimpleNamespace(name="Ascend910B3", total_memory=MEMORY)
npu.set_device = lambda device: None
npu.empty_cache = lambda: None
npu.Stream = lambda priority: object()
npu.stream = contextlib.nullcontext
npu.Event = Event

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.empty = _on_the_host(torch.empty)
