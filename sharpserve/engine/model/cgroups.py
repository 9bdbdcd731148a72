"""Reads the memory and CPU limits of this process's control groups, under cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")

_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


class MemoryLimit(NamedTuple):
    limit_bytes: int
    used_bytes: int  # By all of the group's processes, without the reclaimable page cache.


def read_memory_limits() -> Iterator[MemoryLimit]:
    for directory in _find_group_directories("memory"):
        fields = _read_fields(directory / "memory.stat")
        stats = dict(zip(fields[::2], fields[1::2], strict=True))
        names = ("total_rss", "total_shmem") if "total_rss" in stats else ("anon", "shmem")  # v1, or v2.
        used_bytes = sum(int(stats.get(name, 0)) for name in names)
        for limit in _read_fields(*(directory / name for name in _MEMORY_LIMIT_FILES)):
            if limit.isdigit():  # Otherwise "max".
                yield MemoryLimit(int(limit), used_bytes)


def read_cpu_quotas() -> Iterator[float]:
    """Each quota as a number of CPUs."""
    for directory in _find_group_directories("cpu"):
        paths = (directory / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match _read_fields(*paths):
            case [quota, period] if quota.isdigit():  # Otherwise "max" or -1.
                yield int(quota) / int(period)


def _find_group_directories(controller: str) -> Iterator[Path]:
    """The process's group and its ancestors, whose limits all apply.

    Some may not exist: a container mounts its own group as the root, but can list the host's path for it.
    """
    for line in _read_text(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # The v2 line names no controllers.
            root = MOUNT_DIRECTORY / controller if controllers else MOUNT_DIRECTORY
            group = PurePosixPath(path.lstrip("/"))
            yield from (root / ancestor for ancestor in (group, *group.parents))


def _read_fields(*paths: Path) -> list[str]:
    return [field for path in paths for field in _read_text(path).split()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
