"""Hindsight relabeling (Andrychowicz et al., 2017) of the goals of replayed transitions."""

import jax
import jax.numpy as jnp

from exjax.data.buffer import Buffer, BufferIndex
from exjax.settings import Settings, UnitInterval
from exjax.types import Array, Batch, Key


class HindsightRelabeler(Settings):
    #: Probability that a later state of the episode replaces its goal. Exploration steps are always
    #: relabeled.
    future_goal_probability: UnitInterval = 0.8

    def relabel_goals(self, buffer: Buffer, index: BufferIndex, batch: Batch, key: Key) -> Batch:
        """Returns `batch` with the extras `goal`, and `arrived` where `goal` is `next_obs`."""
        u_future, u_step = jax.random.uniform(key, (2, len(batch.obs)))
        offset: Array = 1 + (u_step * buffer.count_remaining_steps(index)).astype(jnp.int32)
        is_relabeled = batch.extras["exploring"] | (u_future < self.future_goal_probability)
        goal = jnp.where(
            is_relabeled[:, None], buffer.get_obs_after(index, offset), batch.extras["goal"]
        )
        return batch.with_extras(goal=goal, arrived=is_relabeled & (offset == 1))
