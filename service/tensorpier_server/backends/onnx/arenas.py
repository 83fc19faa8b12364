"""Bounds a session's CPU memory. Only an arena that is registered with ONNX Runtime's environment takes a limit."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import onnxruntime

_GROW_AS_REQUESTED = 1  # an arena that grows by powers of two never gives its first region back
# Of run_memory, what the weights of loads that start during another may take from its arena. Larger ones wait.
_PART_FOR_LATECOMERS = 1 / 8


class Arenas:
    """Registers a bounded CPU arena for each session that loads.

    A loading session reads the registered arena without a lock, so replacing it then would corrupt the heap. Loads that
    overlap therefore share one arena, and their weights count against its limit.
    """

    def __init__(self) -> None:
        self._load_ended = threading.Condition()
        self._loading = 0
        self._waiting_sizes: list[int] = []
        self._room = 0  # for more weights in the registered arena

    @contextlib.contextmanager
    def for_a_load(self, options: Any, size: int, run_memory: int) -> Iterator[None]:
        options.add_session_config_entry("session.use_env_allocators", "1")
        with self._load_ended:
            self._waiting_sizes.append(size)
            self._load_ended.wait_for(lambda: not self._loading or size <= self._room)
            weights = sum(self._waiting_sizes)
            self._waiting_sizes.remove(size)
            if not self._loading:
                _register(run_memory + weights)
                self._room = weights + int(run_memory * _PART_FOR_LATECOMERS)
            self._room -= size
            self._loading += 1
        try:
            yield
        finally:
            with self._load_ended:
                self._loading -= 1
                self._load_ended.notify_all()


def _register(limit: int) -> None:
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    config = onnxruntime.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": _GROW_AS_REQUESTED})
    onnxruntime.create_and_register_allocator(memory, config)
