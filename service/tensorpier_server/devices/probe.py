"""Asks torch what devices it sees, in a process of its own: a plug-in may crash, hang or print as it is imported."""

import contextlib
import importlib
import json
import math
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, reduce
from typing import IO, Any, NamedTuple

from tensorpier.protocol.errors import Cause
from tensorpier_server.common.memory_files import create_memory_file
from tensorpier_server.common.process_tuning import end_with_parent
from tensorpier_server.common.running_time import RunningTime
from tensorpier_server.devices.device_types import ACCELERATORS, ATTRIBUTES

_LIMIT_VARIABLE, _DEFAULT_SECONDS = "TENSORPIER_PROBE_SECONDS", 30.0
_SECONDS_TO_DIE = 1.0
_TICK_SECONDS = 0.1
_LONGEST_REASON = 400

_waiters = ThreadPoolExecutor(len(ACCELERATORS), "probe")


class Sighting(NamedTuple):
    """A probe's result: torch's version and the devices that it found, or why it failed."""

    version: str = ""  # torch's; empty if it would not import
    attributes: Sequence[str] = ()  # those of the table that this torch has
    cards: Sequence[tuple[str, int]] = ()  # each device's model and memory, in torch's order
    failure: str = ""


@cache
def probe(torch_type: str, plugin: str | None) -> Future[Sighting]:
    """The result of probing one torch device type. The probe process is started at the first call only."""
    return _waiters.submit(_run, torch_type, plugin, _limit())


def _limit() -> float:
    written = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(written) < math.inf:
            return float(written)
    raise Cause.BAD_REQUEST.error(f"{_LIMIT_VARIABLE} must be a number above 0, but is {written!r}")


def _run(torch_type: str, plugin: str | None, seconds: float) -> Sighting:
    with _scratch_file() as results, _scratch_file() as printed:
        arguments = [str(os.getpid()), str(results.fileno()), torch_type, plugin or ""]
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            pass_fds=[results.fileno()],
            process_group=0,
            # Otherwise torch imports every plug-in, and a broken one would hide the rest.
            env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        )
        try:
            code = _wait(process, seconds)
            ending = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        except subprocess.TimeoutExpired:
            ending = f"timed out after {seconds:g} s ({_LIMIT_VARIABLE})"
            os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
                process.wait(_SECONDS_TO_DIE)
        results.seek(0)
        told = {name: value for line in results for name, value in json.loads(line).items()}
        if not told.pop("finished", False):
            told["failure"] = f"{plugin or 'torch'} {ending}{_last_words(printed)}"
    return Sighting(**told)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int:
    """Like `process.wait`, but time in which we were frozen does not count."""
    clock = RunningTime()
    while True:
        try:
            return process.wait(_TICK_SECONDS)
        except subprocess.TimeoutExpired:
            if clock() > seconds:
                raise


def _scratch_file() -> IO[bytes]:
    """An in-memory file for the probe's output.

    A plug-in could fill a pipe, or hold it open through a child of its own.
    """
    return os.fdopen(create_memory_file("probe"), "rb")


def _last_words(printed: IO[bytes]) -> str:
    printed.seek(max(0, printed.seek(0, os.SEEK_END) - _LONGEST_REASON))
    lines = printed.read(_LONGEST_REASON).decode(errors="replace").strip().splitlines()
    return f"; it last printed {lines[-1]!r}" if lines else ""


def _one_line(text: object) -> str:
    return " ".join(str(text).encode(errors="replace").decode().split())[:_LONGEST_REASON]


def _has(torch: object, attribute: str) -> bool:
    return reduce(lambda owner, name: getattr(owner, name, None), attribute.split("."), torch) is not None


def _cards(torch: Any, torch_type: str) -> list[tuple[str, int]]:
    api = getattr(torch, torch_type)
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        available = api.is_available()
    if not available:
        if complaints:  # this is how torch tells of a driver that is too old, for example
            raise RuntimeError(complaints[-1].message)
        return []
    count = api.device_count()
    if count and torch_type == "npu":
        api.set_device(0)  # torch_npu does not start without it
    found = [api.get_device_properties(index) for index in range(count)]
    return [(_one_line(card.name), int(card.total_memory)) for card in found]


def _probe_here(parent: str, descriptor: str, torch_type: str, plugin: str) -> None:
    def tell(**facts: object) -> None:
        os.write(int(descriptor), json.dumps(facts).encode() + b"\n")

    end_with_parent(int(parent))
    step = "torch would not import"
    try:
        torch = importlib.import_module("torch")
        tell(version=str(torch.__version__), attributes=[name for name in ATTRIBUTES if _has(torch, name)])
        if plugin:
            step = f"{plugin} would not import"
            importlib.import_module(plugin)
        step = f"torch.{torch_type} failed"
        tell(cards=[] if torch_type == "cpu" else _cards(torch, torch_type), finished=True)
    except Exception as failure:
        tell(failure=f"{step}: {type(failure).__name__}: {_one_line(failure)}", finished=True)
    os._exit(0)  # a plug-in's threads and exit handlers could hang too


if __name__ == "__main__":
    _probe_here(*sys.argv[1:])
