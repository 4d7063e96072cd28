"""Batches a host or MJX simulator over all copies of an environment in a compiled program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_batching import sequential_vmap

from exjax.types import Array
from exjax.utils.backend import is_cpu_backend


def call_on_host(
    function: Callable[..., Sequence[np.ndarray]], results: Sequence[Any], *arguments: Array
) -> Sequence[Array]:
    """Calls the pure NumPy `function` once for all copies, under any number of `vmap`s.

    `results` gives the shapes and dtypes for one copy. The arguments and results of `function` have
    one more leading axis, and it must not retain references to them.
    """
    rank = arguments[0].ndim
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]

    def call_on_rows(buffers: Sequence[Any]) -> tuple[tuple[int, ...], Sequence[np.ndarray]]:
        arrays = [*map(np.asarray, buffers)]
        batch_shape = arrays[0].shape[: arrays[0].ndim - rank]
        if len(batch_shape) != 1:
            row_count = math.prod(batch_shape)
            arrays = [x.reshape(row_count, *x.shape[len(batch_shape) :]) for x in arrays]
        return batch_shape, function(*arrays)

    def call_batched(*buffers: Any) -> list[np.ndarray]:
        batch_shape, rows = call_on_rows(buffers)
        return [
            np.asarray(values, shape.dtype).reshape(batch_shape + shape.shape)
            for values, shape in zip(rows, shapes, strict=True)
        ]

    def write_outputs(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        for output, values in zip(outputs, call_on_rows(buffers)[1], strict=True):
            np.asarray(output).ravel()[...] = np.asarray(values).ravel()

    # Sharing XLA's buffers is much faster than `pure_callback`, which can deadlock on one core.
    if is_cpu_backend():
        from jax.experimental.buffer_callback import buffer_callback

        return buffer_callback(write_outputs, shapes, vmap_method="broadcast_all")(*arguments)
    return jax.pure_callback(call_batched, shapes, *arguments, vmap_method="broadcast_all")


def wrap_device_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an MJX `function`: full precision, and sequential on a CPU, where `vmap` is slow."""
    precise = jax.default_matmul_precision("highest")(function)
    return sequential_vmap(precise) if is_cpu_backend() else precise
