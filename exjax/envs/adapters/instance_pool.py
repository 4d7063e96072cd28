"""Owns the host instances of an environment, from creation to `close`."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from exjax.errors import RunError, format_error


class InstancePool:
    """An instance is idle, cached under the digest of its state, or in use by one caller."""

    def __init__(self, name: str, create_instance: Callable[[], Any]) -> None:
        self._name, self._create_instance = name, create_instance
        self._idle: list[Any] = []
        self._cached: dict[bytes, list[Any]] = {}
        self._open_count = self._scope_count = 0
        self._error: RunError | None = None
        self._lock = threading.Lock()

    def acquire_idle(self) -> Any:
        """Returns an instance in any state.

        If the simulator allows no more, this evicts a cached one, whose episode can be replayed.
        """
        with self._lock:
            if self._idle:
                return self._idle.pop()
            try:
                instance = self._create_instance()
            except Exception as error:  # Each simulator reports its limit in its own way.
                if self._open_count and self._cached:
                    return self._pop_cached(next(iter(self._cached)))
                self._error = RunError(
                    f"{self._name}: cannot create instance {self._open_count + 1} "
                    f"({format_error(error)}); each of num_envs and each evaluation episode "
                    "needs its own"
                )
                raise self._error from error
            self._open_count += 1
            return instance

    def acquire_cached(self, digests: Iterable[bytes]) -> list[Any]:
        """Returns the instance in each state, or None where there is none."""
        with self._lock:
            return [*map(self._pop_cached, digests)]

    def release(self, instances: Iterable[Any], digests: Iterable[bytes | None]) -> None:
        """Caches each instance under its digest, or makes it idle if that is None."""
        with self._lock:
            for instance, digest in zip(instances, digests, strict=True):
                if digest:
                    self._cached.setdefault(digest, []).append(instance)
                elif instance is not None:
                    self._idle.append(instance)

    @contextlib.contextmanager
    def open_scope(self) -> Iterator[None]:
        """Closes the instances when the last open scope exits."""
        with self._lock:
            self._scope_count, self._error = self._scope_count + 1, None
        try:
            yield
        except Exception:
            if self._error:  # JAX replaces a callback's exception with its own.
                raise self._error from self._error.__cause__
            raise
        finally:
            with self._lock:
                self._scope_count -= 1
                is_last = not self._scope_count
            if is_last:
                self.close()

    def close(self) -> None:
        """Closes every instance that is not in use, even if some `close` raises."""
        with self._lock:
            instances = self._idle + [each for group in self._cached.values() for each in group]
            self._idle, self._cached = [], {}
            self._open_count -= len(instances)
        with contextlib.ExitStack() as stack:
            for instance in instances:
                stack.callback(instance.close)

    def _pop_cached(self, digest: bytes) -> Any:
        if (group := self._cached.pop(digest, None)) is None:
            return None
        instance = group.pop()
        if group:
            self._cached[digest] = group
        return instance
