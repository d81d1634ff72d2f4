"""A lock between processes that is released if its holder dies, even on a file system without locks."""

import errno
import sys
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

# The holder renews its lease regularly. Another process takes over a lease that was not renewed for this long.
LEASE_SECONDS = 20.0


def _has_locks(path: Path) -> bool:
    """NFS without its lock service has none, and Lustre is often mounted without them."""
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            return error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
    return True


def lock_at(path: Path) -> BaseFileLock:
    """The lock, not yet acquired. Its `timeout` is long enough to tell a live holder from a dead one."""
    if _has_locks(path):
        return FileLock(path, timeout=1)
    return SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=1.5 * LEASE_SECONDS)
