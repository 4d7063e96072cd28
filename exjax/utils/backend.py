"""Behavior that depends on the JAX backend and the number of cores."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def uses_thread_per_seed() -> bool:
    """Whether each core trains a seed of its own. Otherwise seeds are an array axis."""
    return is_cpu_backend() and jax.local_device_count() == 1


def set_matmul_precision(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that sets `precision` for traced matmuls. A CPU always uses float32."""
    return contextlib.nullcontext() if is_cpu_backend() else jax.default_matmul_precision(precision)


def count_cores() -> int:
    return os.process_cpu_count() or 1


def get_microbatch_size(item_count: int, rows_per_item: int) -> int:
    """Returns how many of `item_count` items to process at once. On a CPU, what fits in cache."""
    return max(1024 // rows_per_item, 1) if is_cpu_backend() else item_count


def serialize_vmap_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` of `function` a loop on a CPU, for functions whose one call fills the cache."""
    sequential_function = sequential_vmap(function)
    return lambda *arguments: (sequential_function if is_cpu_backend() else function)(*arguments)
