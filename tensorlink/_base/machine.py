"""How much memory this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, which version 2 leaves unnamed


def usable_memory() -> int:
    """The machine's, or less where a container or a Slurm job has set a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_bytes()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Those of this process's cgroup and all above it. A container may see only its own, in the place of the root."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines():
            controller, _, path = line.partition(":")[2].partition(":")
            if controller in _LIMIT_FILES:
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / controller / each / _LIMIT_FILES[controller] for each in (group, *group.parents))
