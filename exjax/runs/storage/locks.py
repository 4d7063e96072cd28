"""Exclusive locks between processes, which do not outlive their holder."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

#: The time after which the lease of a holder that died on another node expires.
LEASE_SECONDS = 30.0
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def acquire_file_lock(path: Path, blocking: bool) -> Iterator[None]:
    """Raises `filelock.Timeout` if another process holds the lock and `blocking` is false.

    `flock` is preferred, since a suspended process keeps it but would lose a lease.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, blocking=blocking, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED:
                raise
            lease = filelock.SoftFileLease(
                path.with_name(f"{path.name}.lease"),
                lease_duration=LEASE_SECONDS,
                timeout=-1 if blocking else 1.5 * LEASE_SECONDS,
            )
            stack.enter_context(lease)
        yield
