"""Atomic file writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def create_output(path: Path) -> Iterator[Path]:
    """As `write_atomically`, but creates missing parent directories and removes them on failure.

    An `OSError` from a write has no filename, so it is given `path`.
    """
    missing_directories = [directory for directory in path.parents if not directory.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            try:
                yield temporary_path
            except OSError as error:
                if error.errno and error.filename in (None, str(temporary_path)):
                    error.filename = str(path)
                raise
    except BaseException:
        for directory in missing_directories:
            with contextlib.suppress(OSError):
                directory.rmdir()
        raise
