"""Replaces the rewards of stored steps with those of a reward function."""

import jax
import numpy as np

from exjax.data.buffer import Buffer, BufferIndex
from exjax.data.hdf5_columns import iterate_chunks
from exjax.envs.reward_function import RewardFunction
from exjax.types import Array


def relabel_buffer(buffer: Buffer, reward_function: RewardFunction, source: str) -> Buffer:
    """Returns `buffer` with new rewards. Raises `InputError`, naming `source`, for NaN or inf."""

    @jax.jit
    def compute_rewards(buffer: Buffer, index: BufferIndex) -> Array:
        step, _ = buffer.at(index)
        return jax.vmap(reward_function)(step.obs, step.action, buffer.get_obs_after(index, 1))

    env, step = buffer.list_steps()
    stored_rewards = np.empty(len(env), np.float32)
    for chunk in iterate_chunks(len(env), buffer.steps.obs.shape[-1]):
        stored_rewards[chunk] = compute_rewards(buffer, BufferIndex(env[chunk], step[chunk]))
    reward_function.check_finite(stored_rewards, source)
    rewards = np.zeros(buffer.steps.reward.shape, np.float32)
    rewards[env, step % buffer.rows] = stored_rewards
    return buffer.replace(steps=buffer.steps._replace(reward=jax.device_put(rewards)))
