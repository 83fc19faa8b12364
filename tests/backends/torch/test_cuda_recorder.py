"""What a capture leaves behind in torch 2.11, whose CUDA state is played by a few flags."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorpier_server.backends.torch.cuda_recorder import CudaRecorder
from tensorpier_server.devices.capture_mode import capture_lock
from tests.support.torch_models import Function, Loaded, save


def test_a_capture_that_is_broken_off_leaves_none_under_way(monkeypatch):
    cuda = SimpleNamespace(pools=[], generator_taken=False, broken=False)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            cuda.pools.append(pool)
            cuda.generator_taken, cuda.broken = True, False

        def capture_end(self):
            if cuda.broken:
                raise RuntimeError("operation failed due to a previous error during capture")
            cuda.pools.pop()
            cuda.generator_taken = False

    def waits_for_the_device(inputs):
        cuda.broken = cuda.generator_taken

    calls = {"CUDAGraph": Graph, "graph_pool_handle": object, "memory_snapshot": list, "current_device": int}
    for name, call in {**calls, "current_stream": lambda: SimpleNamespace(synchronize=int)}.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.setattr(torch, "zeros", lambda *_, device: None)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", int, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: cuda.pools.remove(pool), raising=False)
    with pytest.raises(RuntimeError, match="previous error"):
        CudaRecorder(waits_for_the_device).record({})
    assert (cuda.pools, cuda.generator_taken) == ([], False)


def test_a_random_op_waits_out_another_threads_capture(tmp_path, threads):
    loaded = Loaded(save(tmp_path / "model.pt2", Function(lambda x: x + torch.rand_like(x)), torch.ones(2)))
    capturing, met = threading.Event(), threading.Event()
    compute = loaded.forms.eager.compute

    def on_cuda(*arguments):
        if capturing.is_set():
            met.set()
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return compute(*arguments)

    loaded.forms.eager.compute = on_cuda
    with capture_lock:
        capturing.set()
        served = threads.submit(loaded, {"x": np.ones(2, np.float32)})
        assert met.wait(60)
        capturing.clear()
    assert (served.result()["output0"] >= 1).all()
