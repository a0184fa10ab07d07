"""What this process may have of the host: memory and cores, within its container's limits."""

import contextlib
import math
import os
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def available_bytes() -> int:
    """Counting the cache of files, which gives way."""
    available = _number(_MEMINFO, "MemAvailable:") << 10
    with contextlib.suppress(OSError, ValueError):  # No limit, which is also written "max".
        limit = int((_CGROUP / "memory.max").read_text())
        used = int((_CGROUP / "memory.current").read_text())
        cached = sum(_number(_CGROUP / "memory.stat", f"{k}_file") for k in ("active", "inactive"))
        available = min(available, max(limit - used + cached, 0))
    return available


def cores() -> int:
    """Two threads of one core count once, since they would share its decoders and its cache."""
    cpus = os.sched_getaffinity(0)
    count = len(cpus)
    with contextlib.suppress(OSError):
        count = len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def _number(path: Path, key: str) -> int:
    for words in map(str.split, path.read_text().splitlines()):
        if words[0] == key:
            return int(words[1])
    raise ValueError(f"{path} has no {key}")
