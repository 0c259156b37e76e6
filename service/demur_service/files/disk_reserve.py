"""Limits on disk use: a reserve for the audit log and other small records, and a quota per key.

The checks take no lock. Call one before each chunk of a large write: concurrent writers then exceed
a limit by at most one chunk each.
"""

import os
from pathlib import Path

from demur_core.errors import DiskFullError
from demur_service.files.temporary import measure_owner_usage_bytes
from demur_service.limits import RESERVED_DISK_BYTES

_RESERVED_INODE_COUNT = 256


def check_disk_reserve(directory: Path, size_bytes: int) -> None:
    """Raise DiskFullError if writing `size_bytes` under `directory` would use the reserve."""
    disk = os.statvfs(directory)
    total_bytes = disk.f_blocks * disk.f_frsize
    # A volume smaller than the reserve would otherwise refuse every write.
    reserved_bytes = RESERVED_DISK_BYTES if total_bytes > RESERVED_DISK_BYTES else total_bytes // 2
    # File systems that allocate inodes on demand report a total of 0.
    lacks_inodes = disk.f_files > 0 and disk.f_favail < _RESERVED_INODE_COUNT
    if lacks_inodes or disk.f_bavail * disk.f_frsize - size_bytes < reserved_bytes:
        raise DiskFullError(
            "The service has too little free disk space for this request. Try again later."
        )


def check_upload_quota(directory: Path, size_bytes: int) -> None:
    """Check that a key's uploads leave at least as much space above the reserve as they take.

    Args:
        directory: From `create_locked_directory`, with the key as its owner.
        size_bytes: The size of the next write.

    Raises:
        DiskFullError: The write would exceed the quota, or use the reserve.
    """
    usage_bytes = measure_owner_usage_bytes(directory) + size_bytes
    try:
        check_disk_reserve(directory, size_bytes + usage_bytes)
    except DiskFullError:
        raise DiskFullError(
            "The service has too little free disk space for this upload: the uploads of one key "
            "may take at most half of it. Try again when earlier jobs have ended."
        ) from None
