"""What the operating system says of the host's processors."""

import os
from contextlib import suppress
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def host_cache_size() -> int | None:
    """Return the bytes in all the last-level caches of the cores that this process may use. Only Linux says."""
    caches: dict[tuple[int, str], int] = {}
    with suppress(OSError, ValueError, AttributeError):
        for core in os.sched_getaffinity(0):
            for folder in CPUS.glob(f"cpu{core}/cache/index*"):
                level, cores, size = ((folder / name).read_text() for name in ("level", "shared_cpu_list", "size"))
                caches[int(level), cores] = 1024 * int(size.strip().removesuffix("K"))
    last = max((level for level, _ in caches), default=0)
    return sum(size for (level, _), size in caches.items() if level == last) or None
