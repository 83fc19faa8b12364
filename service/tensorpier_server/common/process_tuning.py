"""What our processes ask of the operating system and of the C library."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PR_SET_PDEATHSIG = 1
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


def use_one_heap() -> None:
    """Limits glibc to one arena.

    Otherwise each thread that loads a model or reads gRPC messages gets its own. What one has freed is then no use
    to the others, and `malloc_trim` cannot shrink it.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def freeze_heap() -> None:
    """Call once the imports are done, or each full garbage collection holds the loop while it walks the libraries."""
    gc.freeze()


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
