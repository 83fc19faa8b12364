"""Captures a torch run as a CUDA graph. This is the part that only a GPU can run."""

from collections.abc import Mapping

import torch

from tensorpier_server.backends.cuda_graphs import Recording
from tensorpier_server.backends.device_runs import DeviceRun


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
        # Not `torch.cuda.graph`, which waits for the whole device, and so for the lanes.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            outputs = self._run(inputs)
        finally:
            try:
                graph.capture_end()
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        return Recording(graph.replay, outputs, max(0, self._size() - size_before))

    def _size(self) -> int:
        """Of the pool alone, since the lanes allocate meanwhile."""
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(self._pool))
