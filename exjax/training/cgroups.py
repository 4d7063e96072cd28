"""The memory that Linux control groups allow this process, as under Docker or Slurm."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_POINT = Path("/sys/fs/cgroup")
#: By controller: the limit file, the usage file, and the prefix of the totals in memory.stat.
INTERFACES = {
    "": ("memory.max", "memory.current", ""),  # Version 2.
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def read_free_bytes() -> Iterator[int]:
    """Yields the free bytes under each limit on this process's cgroup and its ancestors."""
    for line in MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in INTERFACES.keys() & controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                # A container mounts only part of the path, and an unlimited group reads "max".
                with contextlib.suppress(OSError, ValueError):
                    yield _read_group(MOUNT_POINT / controllers / ancestor, *INTERFACES[controller])


def _read_group(directory: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
    statistics = {}
    with contextlib.suppress(FileNotFoundError):  # Sandboxes such as gVisor have no memory.stat.
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    # The usage includes the page cache, which the kernel reclaims at the limit.
    cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(limit - usage + cached, 0)
