"""Normalization of task rewards that preserves the optimal policy."""

from typing import Literal

import jax.numpy as jnp

from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.settings import Positive, Settings, UnitInterval
from exjax.types import Batch

MIN_DEVIATION = 0.01  # All rewards of a sparse task may be 0 so far.


class TaskRewardNormalizer(Settings):
    #: Center the values, or also divide by the rewards' standard deviation.
    scaling: Literal["none", "center", "standardize"] = "none"
    #: Decay rate of the running statistics per batch. 0 weights all equally.
    rate: UnitInterval = 0.0
    scale: Positive = 1.0  # Multiplies the reward after `scaling`.

    def init(self) -> RunningStatistics:
        """Returns the initial statistics of a window's reward r and of 1 − γⁿ."""
        return RunningStatistics.create((2,))

    def scale_rewards(
        self, moments: RunningStatistics, batch: Batch
    ) -> tuple[RunningStatistics, Batch]:
        """Returns the updated `moments`, and `batch` with normalized rewards.

        Centering is r ← r − (1 − γⁿ)·c, which lowers every value by the constant c. Subtracting the
        mean reward instead would change the value of termination.
        """
        reward, discount_complement = batch.reward, 1 - batch.discount
        moments = moments.update(jnp.stack([reward, discount_complement], -1), self.rate)
        if self.scaling != "none":
            reward = reward - discount_complement * moments.mean[0] / moments.mean[1]
        if self.scaling == "standardize":
            reward = reward / (moments.deviation[0] + MIN_DEVIATION)
        return moments, batch.replace(reward=self.scale * reward)
