"""Selects the device on which a seed trains."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jaxlib import xla_client

from exjax.types import PyTree
from exjax.utils.backend import uses_thread_per_seed
from exjax.utils.tree_utils import count_bytes

#: Below this size, an agent's matmuls take less time than dispatching them to another thread.
SMALL_AGENT_BYTES = 2_500_000

_ENVIRONMENT_LOCK = threading.Lock()


def select_device(agent_state: PyTree, worker: int = 0) -> Any:
    """Returns a single-threaded CPU device for a small `agent_state`, else the default device.

    The choice ignores the number of seeds, so a seed's result does not depend on the others.
    """
    if uses_thread_per_seed() and count_bytes(agent_state) < SMALL_AGENT_BYTES:
        return _get_single_threaded_device(worker)
    return jax.local_devices()[0]


@functools.cache
def _get_single_threaded_device(worker: int) -> Any:
    """Returns a CPU device with one dedicated thread.

    JAX fixes the thread count of its default CPU device at startup, for the whole process. A
    separate client does not affect it, and also works in a notebook where JAX is initialized.
    """
    with _set_environment_variable("PJRT_NPROC", "1"):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


@contextlib.contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    with _ENVIRONMENT_LOCK:
        previous = os.environ.get(name)
        os.environ[name] = value
        try:
            yield
        finally:
            if previous is None:
                del os.environ[name]
            else:
                os.environ[name] = previous
