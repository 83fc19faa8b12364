"""Captures a torch run as a CUDA graph. This is the part that only a GPU can run."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorpier_server.backends.cuda_graphs import Recording
from tensorpier_server.backends.device_runs import DeviceRun

# torch's allocator of pinned memory keeps a pointer to each of these, and cannot be told to drop it.
_broken_off: list[torch.cuda.CUDAGraph] = []


class CudaRecorder:
    """Records one model's graphs into one memory pool."""

    records_alone = False

    def __init__(self, run: DeviceRun) -> None:
        self._run = run
        self._pool = torch.cuda.graph_pool_handle()
        # Rejected graphs too: a capture into a pool whose graphs are all gone trips an assert in torch.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, inputs: Mapping[str, torch.Tensor]) -> Recording:
        self._run(inputs)  # libraries plan and load their kernels, which a capture forbids
        torch.cuda.current_stream().synchronize()
        graph, size_before = torch.cuda.CUDAGraph(), self._size()
        self._graphs.append(graph)
        # Destroying a graph frees its stream's cuBLAS workspace, which other graphs would go on writing to (pytorch
        # issue 193402). With none left before or after, each capture takes a workspace from its own pool.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            with _capturing(graph, self._pool):
                outputs = self._run(inputs)
        except Exception:
            _recover(graph, self._pool)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
        return Recording(graph.replay, outputs, max(0, self._size() - size_before))

    def _size(self) -> int:
        """Of the pool alone, since the lanes allocate meanwhile."""
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(self._pool))


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Not `torch.cuda.graph`, which waits for the whole device, and so for the lanes."""
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


def _recover(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """After a capture that CUDA has broken off, torch 2.11 still takes it to be under way.

    Its allocator would never again reuse memory that two streams have shared, as every large input's is, and so the
    device would fill up. Every random op would fail too, until a capture succeeds.
    """
    with contextlib.suppress(RuntimeError):  # it has already ended
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        _broken_off.append(graph)
    with contextlib.suppress(RuntimeError), _capturing(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()):
        torch.zeros(1, device="cuda")
