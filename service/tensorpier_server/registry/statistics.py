"""A model version's counters, in the form of Triton's statistics extension. They only grow."""

import time
from collections import defaultdict

from typing_extensions import TypedDict

from tensorpier_server.spec.jobs import JobResult, Timing

_EXACT_ROWS = 256


class Duration(TypedDict):
    """A number of events and their total time."""

    count: int
    ns: int


class InferenceStatistics(TypedDict):
    """Where the time of a version's requests went."""

    success: Duration
    fail: Duration
    queue: Duration
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStatistics(TypedDict):
    """The time of a version's batches of one size."""

    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class ModelStatistics(TypedDict):
    """One version's statistics.

    `inference_count` counts rows and `execution_count` batches. `last_inference` is in epoch milliseconds.
    """

    name: str
    version: str
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: InferenceStatistics
    batch_stats: list[BatchStatistics]


def _duration(count: int, seconds: float) -> Duration:
    return {"count": count, "ns": round(seconds * 1e9)}


class _TimingSum:
    def __init__(self) -> None:
        self.count = 0
        self._input = self._compute = self._output = 0.0

    def add(self, timing: Timing, times: int = 1) -> None:
        reading, computing, writing = timing
        self.count += times
        self._input += reading * times
        self._compute += computing * times
        self._output += writing * times

    def durations(self) -> list[Duration]:
        return [_duration(self.count, seconds) for seconds in (self._input, self._compute, self._output)]


class Counters:
    """Accumulates one model version's statistics. It outlasts reloads and evictions."""

    def __init__(self) -> None:
        self._last_inference = 0.0
        self._rows = 0
        self._requests = _TimingSum()
        self._success_seconds = self._queue_seconds = 0.0
        self._failures = 0
        self._failure_seconds = 0.0
        self._runs_by_rows: dict[int, _TimingSum] = defaultdict(_TimingSum)

    def ran(self, rows: int, timing: Timing) -> None:
        # Beyond this, sizes are rounded up to a power of two, or there would be no end of entries.
        self._runs_by_rows[rows if rows <= _EXACT_ROWS else 1 << (rows - 1).bit_length()].add(timing)

    def succeeded(self, rows: int, seconds: float, result: JobResult, requests: int = 1) -> None:
        self._last_inference = time.time()
        self._rows += rows
        self._requests.add(result.timing, requests)
        self._success_seconds += seconds * requests
        self._queue_seconds += result.queue_seconds * requests

    def failed(self, seconds: float) -> None:
        self._failures += 1
        self._failure_seconds += seconds

    def report(self, name: str, version: str) -> ModelStatistics:
        batches: list[BatchStatistics] = []
        for rows, runs in sorted(self._runs_by_rows.items()):
            reading, computing, writing = runs.durations()
            batches.append(
                {"batch_size": rows, "compute_input": reading, "compute_infer": computing, "compute_output": writing}
            )
        reading, computing, writing = self._requests.durations()
        return {
            "name": name,
            "version": version,
            "last_inference": round(self._last_inference * 1e3),
            "inference_count": self._rows,
            "execution_count": sum(runs.count for runs in self._runs_by_rows.values()),
            "inference_stats": {
                "success": _duration(self._requests.count, self._success_seconds),
                "fail": _duration(self._failures, self._failure_seconds),
                "queue": _duration(self._requests.count, self._queue_seconds),
                "compute_input": reading,
                "compute_infer": computing,
                "compute_output": writing,
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "batch_stats": batches,
        }
