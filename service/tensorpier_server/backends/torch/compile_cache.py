"""Finds a compiled program in the cache on disk, or has another process compile it. Any failure costs only speed."""

import contextlib
import hashlib
import logging
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from tensorpier_server.backends.torch import compiler_main
from tensorpier_server.backends.torch.compiled import CompiledProgram
from tensorpier_server.backends.torch.rewrites import Rewrites
from tensorpier_server.devices.capture_mode import capture_lock
from tensorpier_server.spec.device import Device
from tensorpier_server.spec.load_specs import ModelFile

_NICENESS = 10
_LONGEST_SECONDS = 3600.0
_POLL_SECONDS = 0.5
_NEARLY_FULL_BYTES = 2**20
# Beyond this, the packages that were used longest ago are deleted.
MOST_CACHE_BYTES = 20 * 2**30

_compiling = threading.Lock()  # a worker has one compiler process at a time

log = logging.getLogger(__name__)


class CompileJob(NamedTuple):
    """One program to compile, for one device."""

    label: str
    file: ModelFile
    rewrites: Rewrites
    device: Device


def obtain(job: CompileJob, is_wanted: Callable[[], bool]) -> tuple[CompiledProgram, str]:
    """The program, and where it came from, for the log. It blocks, perhaps for minutes."""
    entry = job.device.cache and job.device.cache / f"{_key(job)}.pt2"
    if found := _cached(job, entry):
        return found, "from the cache"
    with _compiling, tempfile.TemporaryDirectory(prefix="tensorpier-", ignore_cleanup_errors=True) as scratch:
        if found := _cached(job, entry):  # the same file under another name, compiled while this one waited
            return found, "from the cache"
        log.info("%s is being compiled, and runs uncompiled meanwhile", job.label)
        began, package = time.monotonic(), Path(scratch, compiler_main.PACKAGE)
        _compile(job, package, is_wanted)
        program = _load(job, package)  # first, as it needs room on a disk that the cache may fill
        if entry is not None:
            _store(package, entry)
        return program, f"made in {time.monotonic() - began:.0f} s"


def _key(job: CompileJob) -> str:
    """Covers all that the compiled code depends on. This package's source stands for the version of its format."""
    with job.file.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    device = torch.device(job.device.torch_device or "cpu")
    card = device.type == "cuda" and (torch.cuda.get_device_name(device), torch.version.cuda)
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    host = platform.machine(), platform.libc_ver(), features and features[0], os.environ.get("ATEN_CPU_CAPABILITY")
    settings = tuple(job.rewrites), str(device), job.device.threads, job.device.exact_fp32
    digest.update(repr((torch.__version__, card, host, settings)).encode())
    return digest.hexdigest()


def _load(job: CompileJob, package: Path) -> CompiledProgram:
    with capture_lock:  # copying the weights to a GPU may wait for all of it
        return CompiledProgram(package, torch.device(job.device.torch_device or "cpu"))


def _cached(job: CompileJob, entry: Path | None) -> CompiledProgram | None:
    if entry is None:
        return None
    try:
        program = _load(job, entry)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as failure:  # a damaged archive can raise nearly anything
        log.warning("%s: the cached %s cannot be used: %r", job.label, entry, str(failure))
        return None
    with contextlib.suppress(OSError):
        entry.touch()
    return program


def _store(package: Path, entry: Path) -> None:
    """An entry appears whole or not at all. Other workers and servers may share the folder."""
    partial = entry.with_suffix(f".{os.getpid()}.partial")
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copyfile(package, partial)
        partial.replace(entry)
        ours = [file for file in entry.parent.iterdir() if re.fullmatch(r"[0-9a-f]{64}\.(pt2|\d+\.partial)", file.name)]
        total = 0
        for file in sorted(ours, key=lambda file: -file.stat().st_mtime):
            if (total := total + file.stat().st_size) > MOST_CACHE_BYTES and file != entry:
                file.unlink(missing_ok=True)
    except OSError as failure:
        log.warning("compiled models cannot be cached in %s: %s", entry.parent, failure)
        with contextlib.suppress(OSError):
            partial.unlink()


def _compile(job: CompileJob, package: Path, is_wanted: Callable[[], bool]) -> None:
    scratch, give_up_at = package.parent, time.monotonic() + _LONGEST_SECONDS
    environment = os.environ | dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(scratch))
    (scratch / compiler_main.JOB).write_bytes(pickle.dumps(job))
    with (scratch / "log").open("w+", errors="replace") as output:
        command = [sys.executable, "-P", "-m", compiler_main.__name__, str(scratch)]
        # Leaving this block closes its stdin, which ends it.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, process_group=0
        ) as process:
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
            while process.poll() is None:
                if not is_wanted() or time.monotonic() > give_up_at:
                    raise TimeoutError("the compiler was stopped")
                time.sleep(_POLL_SECONDS)
        if process.returncode:
            output.seek(0)
            reason = (
                output.read().strip().rpartition("\n")[2] if process.returncode > 0 else f"signal {-process.returncode}"
            )
            if shutil.disk_usage(scratch).free < _NEARLY_FULL_BYTES:  # it could then not even write why it failed
                reason += f" (no space is left in {scratch.parent})"
            raise RuntimeError(f"the compiler failed with {reason}")
