"""Coordinates the processes of `jax.distributed`, each of which trains a shard of the seeds.

They synchronize through the coordinator's key-value store, since a device collective would time
out while the slowest process trains.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import jax

from exjax.errors import RunError, format_error

TIMEOUT_MILLISECONDS = 30 * 24 * 3600 * 1000  # A dead process is detected independently.
VISIBLE_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_gather_counter = itertools.count()


def initialize_distributed(**options: Any) -> None:
    """Calls `jax.distributed.initialize(**options)` with the GPUs of this process."""
    options.setdefault("local_device_ids", _select_local_device_ids())
    jax.distributed.initialize(**options)


def _select_local_device_ids() -> list[int] | None:
    """Returns all visible GPUs if only this process uses them, or None for JAX's default.

    That default is the GPU whose index is the local rank. It is correct only if the tasks on a
    node all see the same GPUs (jax-ml/jax#28194).
    """
    environ = os.environ
    visible = next(filter(None, map(environ.get, VISIBLE_DEVICE_VARIABLES)), None)
    if visible is None or environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    device_count = len(visible.split(","))
    # Under mpirun, Slurm's variables describe its daemons and not this process.
    is_slurm_task = "SLURM_STEP_NUM_NODES" in environ and "OMPI_COMM_WORLD_RANK" not in environ
    owns_devices = is_slurm_task and (
        environ.get("SLURM_NTASKS") == environ["SLURM_STEP_NUM_NODES"]
        or environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(device_count)
    )
    return list(range(device_count)) if device_count == 1 or owns_devices else None


def is_primary_process() -> bool:
    """Whether this process writes the files that belong to no seed."""
    return jax.process_index() == 0


def select_process_shard[T](items: list[T]) -> list[T]:
    return items[jax.process_index() :: jax.process_count()]


def gather_from_processes(value: Any) -> list[Any]:
    """Blocks until every process has called this, and returns their JSON-serializable values."""
    if jax.process_count() == 1:
        return [value]
    from jax._src.distributed import global_state  # The store has no public API.

    store: Any = global_state.client
    gather_index = next(_gather_counter)
    keys = [f"exjax/{gather_index}/{index}" for index in range(jax.process_count())]
    store.key_value_set(keys[jax.process_index()], json.dumps(value))
    return [json.loads(store.blocking_key_value_get(key, TIMEOUT_MILLISECONDS)) for key in keys]


@contextlib.contextmanager
def synchronize_processes() -> Iterator[None]:
    """Ends the block with a barrier, and raises in every process if it raised in one."""
    try:
        yield
    except Exception as error:
        gather_from_processes(format_error(error))
        raise
    for index, message in enumerate(gather_from_processes(None)):
        if message is not None:
            raise RunError(f"process {index}: {message}")
