"""Writes steps to HDF5 files in D4RL's layout, with `next_observations`."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from exjax.data.buffer import Buffer, BufferIndex, Transition
from exjax.data.hdf5_columns import iterate_chunks
from exjax.errors import InputError
from exjax.utils.file_io import create_output

Table = dict[str, np.ndarray]


def from_buffer(buffer: Buffer) -> Table:
    """Returns every stored step. Episodes are contiguous, and sorted by start time."""
    return _read_rows(jax.device_get(buffer), *_list_stored_steps(buffer))


def iterate_buffer_chunks(buffer: Buffer) -> Iterator[Table]:
    """Yields `from_buffer`'s rows in chunks. For images, the table is 9 times the buffer's size."""
    host_buffer, (env, step_index) = jax.device_get(buffer), _list_stored_steps(buffer)
    for chunk in iterate_chunks(len(env), host_buffer.steps.obs.shape[-1]):
        yield _read_rows(host_buffer, env[chunk], step_index[chunk])


def from_episodes(transitions: Transition) -> Table:
    """Returns the valid steps of [time, episode, ...] `transitions`, episode by episode."""
    transitions = jax.tree.map(lambda x: np.swapaxes(np.asarray(x), 0, 1), transitions)
    valid = np.asarray(transitions.valid)
    is_last = (np.arange(valid.shape[1]) + 1 == valid.sum(1, keepdims=True))[valid]
    step = jax.tree.map(lambda x: x[valid], transitions)
    return _build_table(
        step, step.next_obs, is_last, step.terminated, step.step_extras | step.episode_extras
    )


def write_tables(path: Path, tables: Iterable[Table]) -> int:
    """Writes the concatenation of `tables` to `path`, and returns the row count."""
    with create_output(path) as temporary_path, _create_hdf5(temporary_path) as file:
        file.attrs["normalised_actions"] = True  # In [-1, 1], whatever the environment's range.
        for table in (table for table in tables if len(table["rewards"])):
            for name, column in table.items():
                if name not in file:
                    file.create_dataset(name, data=column, maxshape=(None, *column.shape[1:]))
                else:
                    file[name].resize(len(file[name]) + len(column), axis=0)
                    file[name][len(file[name]) - len(column) :] = column
        if "rewards" not in file:
            raise InputError(f"no steps to write to {path}: every step had NaN or infinity")
        return len(file["rewards"])


@contextlib.contextmanager
def _create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Raises a plain `OSError` if a write fails.

    The chunk cache is disabled, because HDF5 segfaults after it fails to flush one to a full disk.
    """
    try:
        with h5py.File(path, "w", rdcc_nbytes=0) as file:
            yield file
    except (OSError, RuntimeError, ValueError) as error:
        # h5py's exception type depends on the failed call, but the message always has the errno.
        if match := re.search(r"errno = (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise


def _list_stored_steps(buffer: Buffer) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `BufferIndex` fields of every stored step, sorted by episode start time."""
    oldest, step_count, time = jax.device_get(
        (buffer.get_oldest_step(), buffer.step_count, buffer.steps.time)
    )
    env = np.repeat(np.arange(len(step_count)), step_count - oldest)
    step_index = np.concatenate([np.arange(*span) for span in zip(oldest, step_count, strict=True)])
    order = np.lexsort((step_index, env, step_index - time[env, step_index % buffer.rows]))
    return env[order], step_index[order]


def _read_rows(host_buffer: Buffer, env: Any, step_index: Any) -> Table:
    index = BufferIndex(env, step_index)
    (step, episode), next_obs = jax.tree.map(
        np.array, (host_buffer.at(index), host_buffer.get_obs_after(index, 1))
    )
    is_last = step.time + 1 == episode.length
    return _build_table(step, next_obs, is_last, episode.terminated, step.extras | episode.extras)


def _build_table(
    step: Any, next_obs: np.ndarray, is_last: np.ndarray, terminated: np.ndarray, extras: dict
) -> Table:
    """Returns D4RL's columns. An episode that ends without termination gets a timeout flag."""
    infos = {
        "infos/" + jax.tree_util.keystr(path, simple=True, separator="/"): column
        for path, column in jax.tree.leaves_with_path(extras)
    }
    return infos | {
        "observations": step.obs,
        "actions": step.action,
        "rewards": step.reward,
        "next_observations": next_obs,
        "terminals": is_last & terminated,
        "timeouts": is_last & ~terminated,
    }
