"""Tells a frozen worker from a hung one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_PROCESSES, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def is_frozen(pid: int, processes: Path = _PROCESSES, cgroups: Path = _CGROUPS) -> bool:
    """Whether a signal, a debugger or the cgroup freezer has stopped a process. One that sleeps or waits is not."""
    try:
        state = (processes / f"{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
        if state not in (b"S", b"D"):  # which are all that the freezer shows of itself
            return state in (b"T", b"t")
        groups = (processes / f"{pid}/cgroup").read_text().splitlines()
        ours = (processes / "self/cgroup").read_text().splitlines()
    except OSError:
        return False
    for file, sign in (each for group in groups if group not in ours for each in _signs(group, cgroups)):
        with contextlib.suppress(OSError):
            if sign in file.read_text().splitlines():
                return True
    return False


def _signs(group: str, cgroups: Path) -> Iterator[tuple[Path, str]]:
    """The files that may say that a group is frozen, each with the line that does."""
    _, controllers, path = group.split(":", 2)
    if not controllers:  # version 2, alone or beside version 1
        yield from ((cgroups / f"{mount}{path}/cgroup.events", "frozen 1") for mount in (".", "unified"))
    elif "freezer" in controllers.split(","):
        yield cgroups / f"{controllers}{path}/freezer.state", "FROZEN"
