"""Recorded episodes as host arrays, and their conversion to a `Buffer`."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from exjax.data.buffer import Buffer, EpisodeTable, StepTable
from exjax.data.hdf5_columns import iterate_chunks
from exjax.data.trajectory_sampling import TERMINAL_KEY
from exjax.envs.spaces import ActionCodec, ObservationCodec
from exjax.errors import InputError

ALIGNMENT = 64  # On a CPU, JAX does not copy an array with this alignment in bytes.


class EpisodeArrays(NamedTuple):
    """Concatenated episodes, as NumPy arrays."""

    obs: np.ndarray  # [step, obs]
    action: np.ndarray  # [step, action]
    reward: np.ndarray  # [step]
    length: np.ndarray  # [episode], never 0
    last_obs: np.ndarray  # [episode, obs]
    terminated: np.ndarray  # [episode]
    has_normalized_actions: bool = False  # Whether actions are known to be in [-1, 1].
    has_integer_actions: bool = False  # Whether the file stores actions as integers or booleans.
    has_rewards: bool = True  # If false, `reward` is all zeros.
    #: [step]: terminal flags, for data whose episodes continue after a terminal step.
    terminal_steps: np.ndarray | None = None
    observation_codec: ObservationCodec | None = None  # The codec that produced `obs`, if any.
    action_codec: ActionCodec | None = None  # That of the recorded action space, if any.


def allocate_aligned_array(*shape: int, dtype: type = np.float32) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def concatenate_chunks(chunks: Iterable[np.ndarray], *shape: int) -> np.ndarray:
    """Concatenates `chunks` into an aligned array of `shape`, holding one chunk at a time."""
    result, offset = allocate_aligned_array(*shape), 0
    for chunk in chunks:
        result[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return result


def to_buffer(episodes: EpisodeArrays) -> Buffer:
    """Returns a full, single-environment buffer whose arrays stay on the host."""
    row_count, length = len(episodes.obs), episodes.length.astype(np.int32)
    if row_count >= 2**31:
        raise InputError(f"the dataset has {row_count:,} steps, and the limit is {2**31 - 1:,}")
    start = np.cumsum(length, dtype=np.int32) - length
    episode, time = (
        allocate_aligned_array(row_count, dtype=np.int32),
        allocate_aligned_array(row_count, dtype=np.int32),
    )
    for chunk in iterate_chunks(row_count, row_size=4):
        steps = np.arange(chunk.start, chunk.stop, dtype=np.int32)
        episode[chunk] = np.searchsorted(start, steps, side="right") - 1
        time[chunk] = steps - start[episode[chunk]]
    extras = {} if episodes.terminal_steps is None else {TERMINAL_KEY: episodes.terminal_steps}
    buffer = Buffer(
        StepTable(episodes.obs, episodes.action, episodes.reward, episode, time, extras),  # type: ignore[arg-type]
        EpisodeTable(episodes.last_obs, start, length, episodes.terminated, {}),  # type: ignore[arg-type]
        *np.array([row_count, len(length), 0], np.int32),
    )
    return jax.tree.map(lambda x: x[None], buffer)
