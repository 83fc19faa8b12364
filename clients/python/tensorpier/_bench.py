"""`tensorpier bench`: a model's rate and latency under callers that each wait for a reply before they ask again."""

import asyncio
import json
import re
import sys
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from tensorpier import AsyncClient, OdlaError
from tensorpier._results import Outputs
from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.tensors import Array

_DEFAULT_CONCURRENCY = "1,2,4,8,16,32"
# An AsyncClient opens no more HTTP connections than this.
_MOST_CALLERS = 256
_MOST_SECONDS = 3600
_PAUSE_AFTER_ERROR_SECONDS = 0.01
_BUSY_CLIENT = 0.9
_COLUMNS = {
    "concurrency": "concurrency",
    "requests_per_second": "requests/s",
    "p50_ms": "p50 ms",
    "p90_ms": "p90 ms",
    "p99_ms": "p99 ms",
    "queue_ms": "queue ms",
    "device_ms": "device ms",
    "errors": "errors",
}

Concurrency = Annotated[
    list[str] | None,
    typer.Option("--concurrency", "-c", help="Numbers of callers to try.", show_default=_DEFAULT_CONCURRENCY),
]
Seconds = Annotated[float, typer.Option("--seconds", "--duration", "-d", help="How long to try each concurrency.")]


class Load(NamedTuple):
    """How hard, and for how long, a benchmark calls."""

    concurrency: list[int]
    seconds: float


def parse_load(concurrency: Sequence[str] | None, seconds: float) -> Load:
    text = ",".join(concurrency or [_DEFAULT_CONCURRENCY])
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(word.isdecimal() and 1 <= int(word) <= _MOST_CALLERS for word in words):
        raise ValueError(f"--concurrency takes numbers from 1 to {_MOST_CALLERS}, as in 1,4,16, but is {text!r}")
    if not 0 < seconds <= _MOST_SECONDS:
        raise ValueError(f"--seconds must be above 0 and at most {_MOST_SECONDS}, but is {seconds:g}")
    return Load(list(map(int, words)), seconds)


class _Level:
    """The measurements at one concurrency."""

    def __init__(self, callers: int) -> None:
        self._callers = callers
        self._latencies = array("d")
        self._queue_seconds = self._device_seconds = 0.0
        self._errors: Counter[str] = Counter()
        self._first_error: str | None = None
        self._start, self._cpu_start = time.perf_counter(), time.process_time()

    async def run(self, infer: Callable[[], Awaitable[Outputs[Array]]], seconds: float) -> None:
        """Requests that are under way at the end are waited for: to drop them would leave out the slowest."""
        async with asyncio.TaskGroup() as group:
            for _ in range(self._callers):
                group.create_task(self._call_until(infer, self._start + seconds))

    async def _call_until(self, infer: Callable[[], Awaitable[Outputs[Array]]], end: float) -> None:
        while True:
            sent = time.perf_counter()
            try:
                outputs = await infer()
            except OdlaError as error:
                self._errors[error.status.wire_name] += 1
                self._first_error = self._first_error or f"{error.status.wire_name}: {error}"
                await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)
            else:
                self._latencies.append(time.perf_counter() - sent)
                self._queue_seconds += outputs.queue_seconds
                self._device_seconds += outputs.device_seconds
            if time.perf_counter() >= end:
                return

    def summary(self) -> dict[str, Any]:
        seconds, answered = time.perf_counter() - self._start, len(self._latencies)
        times: dict[str, float | None] = dict.fromkeys(["p50_ms", "p90_ms", "p99_ms", "queue_ms", "device_ms"])
        if answered:
            percentiles = np.percentile(self._latencies, [50, 90, 99], method="inverted_cdf").tolist()
            spent = [*percentiles, self._queue_seconds / answered, self._device_seconds / answered]
            times = {name: 1000 * each for name, each in zip(times, spent, strict=True)}
        return {
            "concurrency": self._callers,
            "seconds": seconds,
            "requests": answered,
            "requests_per_second": answered / seconds,
            **times,
            "errors": self._errors.total(),
            "errors_by_status": dict(self._errors),
            "first_error": self._first_error,
            "client_cores": (time.process_time() - self._cpu_start) / seconds,
        }


def bench(
    pier: AsyncClient, model: str, version: str | None, inputs: Mapping[str, Array], load: Load, as_json: bool
) -> int:
    """Measure and print, and return the exit status."""
    tensors = [
        {"name": name, "datatype": ElementType.of(each.dtype).name, "shape": list(each.shape)}
        for name, each in inputs.items()
    ]
    described = ", ".join("{name} {datatype} {shape}".format_map(tensor) for tensor in tensors)
    infer = partial(pier.infer, model, inputs, version=version)
    show: Callable[[str], None] = (lambda _: None) if as_json else partial(print, flush=True)
    levels: list[dict[str, Any]] = []

    async def measure() -> None:
        async with pier:
            try:
                await infer()  # untimed, as it may load the model
            except OdlaError:
                hint = "--batch, --length, --shape and files change the inputs"
                print(f"tensorpier: the first request failed. It had {described}; {hint}", file=sys.stderr)
                raise
            show(f"{model} on {described}; {load.seconds:g} s for each line")
            show(_line(_COLUMNS.values()))
            for callers in load.concurrency:
                # An untimed round opens connections and buffers. Beside a slow model those cost nothing.
                if not levels or levels[-1]["p50_ms"] < 1000 * load.seconds:
                    await _Level(callers).run(infer, 0)
                level = _Level(callers)
                try:
                    await level.run(infer, load.seconds)
                finally:
                    levels.append(level.summary())
                    show(_line(levels[-1][key] for key in _COLUMNS))
                if not levels[-1]["requests"]:
                    return

    interrupted = False
    try:
        asyncio.run(measure())
    except KeyboardInterrupt:
        interrupted = True
    if as_json:
        print(json.dumps({"model": model, "inputs": tensors, "levels": levels, "interrupted": interrupted}, indent=2))
    for note in _notes(levels, interrupted):
        print(f"tensorpier: {note}", file=sys.stderr)
    return 130 if interrupted else int(not levels[-1]["requests"])


def _line(cells: Iterable[object]) -> str:
    texts = ("-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    return "  ".join(text.rjust(max(len(title), 7)) for text, title in zip(texts, _COLUMNS.values(), strict=True))


def _notes(levels: Sequence[Mapping[str, Any]], interrupted: bool) -> Iterable[str]:
    for level in levels:
        if level["errors"]:
            yield "at concurrency {concurrency}, {errors} failed; the first with {first_error}".format_map(level)
    if busy := [str(level["concurrency"]) for level in levels if level["client_cores"] > _BUSY_CLIENT]:
        yield f"at concurrency {', '.join(busy)}, this command filled a core, so the server may be faster than shown"
    if interrupted:
        yield "interrupted"
    elif not levels[-1]["requests"]:
        yield "stopped, as no request was answered"
