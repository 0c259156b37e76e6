"""The number of CPUs that this process may use, with cgroup quotas applied."""

import math
import os
from pathlib import Path

_QUOTA_FILES_BY_CGROUP_VERSION = {
    2: ["cpu.max"],
    1: ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"],
}


def get_available_cpu_count(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota (rounded up) if lower."""
    cpu_count = os.process_cpu_count() or 1
    for names in _QUOTA_FILES_BY_CGROUP_VERSION.values():
        paths = [cgroup_directory / name for name in names]
        if paths[0].is_file():
            quota_us, period_us = " ".join(path.read_text() for path in paths).split()
            if quota_us not in ("max", "-1"):
                return min(cpu_count, math.ceil(int(quota_us) / int(period_us)))
    return cpu_count
