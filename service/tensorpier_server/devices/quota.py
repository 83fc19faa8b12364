"""How many cores this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The cores in this process's affinity, limited by its container's CPU quota."""
    return cores_within(len(os.sched_getaffinity(0)), cpu_quota(Path("/proc/self"), Path("/sys/fs/cgroup")))


def cores_within(cores: int, quota: float | None) -> int:
    """The cores that a quota allows, rounded down.

    More threads would spend it early, and all stall until the period ends.
    """
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def cpu_quota(process: Path, usual_mount: Path) -> float | None:
    """The CPU quota in cores: the tightest of the process's control group and its ancestors, in cgroup v1 or v2."""
    groups = [usual_mount, *_groups(process)]  # a sandbox may show its limits there without a real mount
    return min((quota for group in groups if (quota := _quota_of(group)) is not None), default=None)


def _groups(process: Path) -> Iterator[Path]:
    if not (process / "cgroup").exists():
        return
    memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
    # Version 2's one hierarchy lists no controllers.
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in (process / "mountinfo").read_text().splitlines():
        place, _, kind = line.partition(" - ")
        (root, mount), (filesystem, *_, options) = place.split()[3:5], kind.split()
        if filesystem == "cgroup2" or (filesystem == "cgroup" and "cpu" in options.split(",")):
            path = paths.get("" if filesystem == "cgroup2" else "cpu", PurePosixPath(root))
            # A container is often shown its own group as the whole mount.
            inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, group) for group in (inside, *inside.parents))


def _quota_of(group: Path) -> float | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):  # they are the other version's, or the group has no CPU controller
            quota, period = " ".join((group / name).read_text() for name in files).split()
            return int(quota) / int(period) if quota.isdigit() else None
    return None
