"""How much memory this host lets a job use, and how much this process has."""

import contextlib
import os
from pathlib import Path


def host_memory(root: Path = Path("/")) -> int:
    """The lowest of the host's memory and the limits of this process's cgroup and of those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = {"": "/", "memory": "/"}  # by controller, of which version 2 names none
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[controller].lstrip("/"))
        # A container may see its own group at the top, under none of the names that lead there.
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                limits.append(int((root / "sys/fs/cgroup" / controller / folder / name).read_text()))
    return min(limits)


def resident_memory() -> int:
    """What this process holds now, or where the system does not say, about what importing torch takes."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 250_000_000
