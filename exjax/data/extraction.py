"""Copies a range of a replay buffer's steps into a buffer of a fixed size."""

import jax
import numpy as np

from exjax.data.buffer import Buffer, BufferIndex
from exjax.data.episode_arrays import EpisodeArrays, to_buffer
from exjax.types import Array


def extract_steps(buffer: Buffer, end: Array, size: int) -> Buffer | None:
    """Returns the latest `size` steps before `end` [environment], or None if there are none.

    The result has one environment, `size` rows and `size` episode slots, and no extras. An
    episode that continues past `end` is truncated there.
    """
    host = jax.device_get(buffer)
    env, step = buffer.list_steps()
    rows = np.flatnonzero(step < np.asarray(end)[env])
    rows = np.sort(rows[np.argsort(step[rows], kind="stable")[-size:]])
    if not len(rows):
        return None
    env, step = env[rows], step[rows]
    steps, episodes = host.at(BufferIndex(env, step))
    is_last = (np.diff(env, append=-1) != 0) | (np.diff(steps.episode, append=-1) != 0)
    arrays = EpisodeArrays(
        obs=np.asarray(steps.obs),
        action=np.asarray(steps.action),
        reward=np.asarray(steps.reward),
        length=np.diff(np.flatnonzero(is_last), prepend=-1),
        last_obs=np.asarray(host.get_obs_after(BufferIndex(env[is_last], step[is_last]), 1)),
        terminated=np.asarray(episodes.terminated & (steps.time + 1 == episodes.length))[is_last],
    )

    def pad_table(table: Array) -> np.ndarray:
        return np.pad(table, [(0, 0), (0, size - table.shape[1]), *[(0, 0)] * (table.ndim - 2)])

    result = to_buffer(arrays)
    step_table, episode_table = jax.tree.map(pad_table, (result.steps, result.episodes))
    return jax.device_put(result.replace(steps=step_table, episodes=episode_table))
