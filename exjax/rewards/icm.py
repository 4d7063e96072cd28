"""ICM (Pathak et al., 2017) on states: the error of a forward model.

With no learned features the inverse model cannot affect the reward, so there is none.
"""

import chex
import jax.numpy as jnp

from exjax.networks.layers import compute_safe_norm
from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward
from exjax.types import Array, Batch, Key, Spec


def compute_prediction_error(predicted: Array, target: Array) -> Array:
    """Returns ‖target − predicted‖, [...], for two arrays [..., d]."""
    chex.assert_equal_shape([predicted, target])
    return compute_safe_norm(target - predicted)


def compute_icm_loss(predicted: Array, next_obs: Array) -> Array:
    """Returns the scalar E ‖s' − f(s, a)‖, for `predicted` f(s, a) and `next_obs` [batch, d]."""
    return compute_prediction_error(predicted, next_obs).mean()


def compute_icm_reward(predicted: Array, next_obs: Array) -> Array:
    """Returns log(1 + ‖s' − f(s, a)‖), [batch], for `predicted` and `next_obs` [batch, d]."""
    return jnp.log1p(compute_prediction_error(predicted, next_obs))


class ICM(LearnedReward):
    def model(self, key: Key, spec: Spec) -> Network:
        return mlp(key, spec.obs_size + spec.action_size, self.width, spec.obs_size)

    def loss(self, model: Network, batch: Batch, key: Key) -> Array:
        return compute_icm_loss(model(batch.obs, batch.action), batch.next_obs)

    def reward(self, state: TrainState[Network], batch: Batch, key: Key) -> Array:
        return compute_icm_reward(state.model(batch.obs, batch.action), batch.next_obs)
