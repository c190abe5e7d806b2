"""Linux's page cache, disk counters and memory limits."""

import os
import sys
from pathlib import Path


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_reads(path: Path) -> int:
    """The reads that the device under `path` has completed, for any process."""
    device = path.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counters.exists():
        sys.exit(f"{path} is on no plain block device, so its reads cannot be counted")
    return int(counters.read_text().split()[0])


def cap_memory(cgroup: Path, size: int) -> None:
    """The cap covers the page cache too. Either version of cgroups will do."""
    for name in ("memory.max", "memory.limit_in_bytes"):
        if (cgroup / name).exists():
            (cgroup / name).write_text(str(size))
            return
    sys.exit(f"{cgroup} has no memory controller")
