"""The baseline: uniform random actions, and no learning."""

from typing import Any, ClassVar

import jax.numpy as jnp

from exjax.rewards.base import Reward
from exjax.types import Array, Batch, Key


class ZeroReward(Reward):
    acts_uniformly: ClassVar[bool] = True

    def reward(self, state: Any, batch: Batch, key: Key) -> Array:
        return jnp.zeros_like(batch.reward)
