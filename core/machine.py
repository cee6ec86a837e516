"""What this machine offers, seen from inside whatever container we run in."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def thread_limit(requested: int | None = None, cgroup: Path = CGROUP) -> int | None:
    """The thread count to give OpenVINO, or None to let it choose.

    Left alone, it keeps a hybrid Intel CPU's work on the fast cores, and a count above theirs spreads it over the
    slow ones too. But it ignores CPU quotas, and more threads than the quota allows get throttled.
    """
    if requested:
        return requested
    limits, processors = _cpu_limits(cgroup), os.cpu_count() or 1
    return usable_threads(cgroup) if min(limits, default=processors) < processors else None


def usable_threads(cgroup: Path = CGROUP) -> int:
    """The physical cores, or fewer under a quota or an affinity mask."""
    return max(1, min([psutil.cpu_count(logical=False) or os.cpu_count() or 1, *_cpu_limits(cgroup)]))


def _cpu_limits(cgroup: Path) -> list[int]:
    limits = []
    with suppress(AttributeError):  # macOS has no affinity masks
        limits.append(len(psutil.Process().cpu_affinity()))
    for group in _groups(cgroup, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            limits.append(quota[0] // quota[1])
    with suppress(KeyError, ValueError, OverflowError):
        limits.append(math.floor(float(os.environ["CPU_CORES"])))  # set on Hugging Face Spaces
    return limits


def available_memory(cgroup: Path = CGROUP) -> int:
    """The bytes that this process can still take: the machine's, or less under a container, systemd or Slurm."""
    room = [psutil.virtual_memory().available]
    for group in _groups(cgroup, "memory"):
        stat = {name: int(value) for name, value in map(str.split, _lines(group / "memory.stat"))}
        used = sum(_numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes"))
        # The page cache is given back on demand. In version 1, only the totals count the groups below.
        cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        files = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [limit for file in files for limit in _numbers(group / file)]
        limits += [stat[name] for name in stat.keys() & {"hierarchical_memory_limit"}]  # of ancestors out of sight
        room += [limit - max(0, used - cache - stat.get("slab_reclaimable", 0)) for limit in limits]
    return max(0, int(min(room)))


def _groups(cgroup: Path, controller: str) -> set[Path]:
    """The folders of this process's control group and its ancestors, in versions 1 and 2. Some may not exist."""
    groups = {cgroup, cgroup / controller}
    for line in _lines(MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            mounts = (controllers, controller) if controllers else ("",)
            groups |= {cgroup / mount / each for mount in mounts for each in (own, *own.parents)}
    return groups


def peak_memory() -> int:
    """The most memory that this process has held, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _lines(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []


def _numbers(*files: Path) -> list[int]:
    """The integers in these files; none if a file is missing or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
