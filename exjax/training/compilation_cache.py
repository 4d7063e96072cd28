"""JAX's persistent compilation cache, enabled for the duration of a command."""

import contextlib
import threading
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import jax
import platformdirs

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
#: A file in the cache directory. Entries that were last modified before it have been verified.
TIMESTAMP_FILE = ".exjax-verified"

_lock = threading.Lock()
_active_count = 0
_exit_stack = contextlib.ExitStack()


@contextlib.contextmanager
def configure_compilation_cache() -> Iterator[None]:
    """Enables JAX's cache within the block, unless the user has configured or disabled it.

    Blocks may overlap across threads. JAX's settings are restored when the last one exits.
    """
    global _active_count
    with _lock:
        if not _active_count and jax.config.values["jax_enable_compilation_cache"]:
            _exit_stack.enter_context(_configure_cache())
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _exit_stack.close()


@contextlib.contextmanager
def _configure_cache() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if jax.config.values["jax_compilation_cache_dir"] is None:
            from jax.experimental.compilation_cache.compilation_cache import reset_cache

            default_settings = _set_jax_config(
                jax_compilation_cache_dir=platformdirs.user_cache_dir("exjax"),
                jax_compilation_cache_max_size=2**31,
                jax_persistent_cache_min_compile_time_secs=0.1,
            )
            stack.enter_context(default_settings)
            reset_cache()  # JAX reads these settings only once.
            stack.callback(reset_cache)
        if directory := jax.config.values["jax_compilation_cache_dir"]:
            with contextlib.suppress(OSError):  # The directory is new, remote or read-only.
                _remove_truncated_entries(Path(directory))
        yield


def _remove_truncated_entries(directory: Path) -> None:
    """JAX writes entries in place and never overwrites one, so a partial write would persist."""
    timestamp, pending = directory / TIMESTAMP_FILE, directory / f"{TIMESTAMP_FILE}.tmp"
    verified_until = timestamp.stat().st_mtime_ns if timestamp.exists() else 0
    pending.touch()
    for entry in directory.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
            if entry.stat().st_mtime_ns >= verified_until and _is_truncated(entry.read_bytes()):
                entry.unlink()
    pending.replace(timestamp)


def _is_truncated(content: bytes) -> bool:
    """False for data that is not zstd, such as the zlib entries of JAX on an older Python."""
    try:
        zstd.decompress(content)
    except zstd.ZstdError:
        return ZSTD_MAGIC.startswith(content[: len(ZSTD_MAGIC)])
    return False


@contextlib.contextmanager
def _set_jax_config(**values: Any) -> Iterator[None]:
    previous_values = {name: jax.config.values[name] for name in values}
    try:
        for name, value in values.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in previous_values.items():
            if jax.config.values[name] == values[name]:  # Otherwise the user has since set it.
                jax.config.update(name, value)
