"""How much more memory this process can take, within any limit that a container or a batch system sets."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, which version 2 of cgroups leaves empty: the files that hold a group's limit and its use.
_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


def _left_in_cgroups() -> Iterator[int]:
    """Yield what is left under the limit of this process's control group, and under that of each group around it."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents) if controller in _FILES else ():
            with suppress(OSError, ValueError):  # a container hides the groups around it, and no limit reads "max"
                limit, used = (int((_CGROUPS / controller / folder / file).read_text()) for file in _FILES[controller])
                yield limit - used


def free_memory() -> int:
    """Return the bytes that are free on the machine, or the fewer that a control group or `ulimit -v` leaves."""
    import psutil

    left = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        left += _left_in_cgroups()
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            left.append(limit - process.memory_info().vms)
    return max(0, int(min(left)))
