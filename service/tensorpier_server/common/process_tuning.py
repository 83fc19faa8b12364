"""What our processes ask of the operating system and of the C library."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PR_SET_PDEATHSIG = 1
# A tenth of a busy core. The lowest priority would leave work undone for as long as the load lasts.
_BACKGROUND_NICENESS = 10
_MIB = 1024 * 1024


def spawn(
    module: str, named: Sequence[int], inherited: Sequence[int] = (), environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Runs a module of ours with these descriptors. Its arguments are our process id and the `named` ones.

    The loop's own spawn forks, which disturbs gRPC's threads. In a process group of its own, the child does not get
    the Ctrl-C that starts a drain.
    """
    command = [sys.executable, "-P", "-u", "-m", module, *map(str, (os.getpid(), *named))]
    descriptors = [*named, *inherited]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors, process_group=0, env=environment)


def end_with_parent(parent: int) -> None:
    """Has the kernel kill this process when the server dies, even in the middle of a run."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload that is sent by name reaches us too


def lower_thread_priority() -> None:
    """For the calling thread and those that it starts. Only privilege can undo it, so use a thread that will end."""
    with contextlib.suppress(OSError):
        niceness = os.getpriority(os.PRIO_PROCESS, thread := threading.get_native_id())
        os.setpriority(os.PRIO_PROCESS, thread, niceness + _BACKGROUND_NICENESS)


def restore_priority(pid: int) -> None:
    """Gives all of a child's threads our own priority, where the system permits that."""
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), os.getpriority(os.PRIO_PROCESS, 0))


def use_one_heap() -> None:
    """Limits glibc to one arena.

    Otherwise each thread that loads a model or reads gRPC messages gets its own. What one has freed is then no use
    to the others, and `malloc_trim` cannot shrink it.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def tune_process() -> None:
    """Tunes the engine's or a front end's process for many connections and large tensors."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # Threads that decode large requests must hand the GIL back to the event loop promptly.
    sys.setswitchinterval(0.001)

    # Otherwise glibc takes fresh pages for each large buffer, and their faults cost more than the copy into them.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 * _MIB)
    use_one_heap()
