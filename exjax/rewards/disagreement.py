"""Disagreement (Pathak et al., 2019): the variance among an ensemble of forward models."""

from collections.abc import Sequence
from typing import Annotated

import chex
import jax
import jax.numpy as jnp
from annotated_types import Ge

from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward
from exjax.rewards.icm import compute_prediction_error
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Spec


def compute_disagreement_loss(predictions: Sequence[Array], next_obs: Array) -> Array:
    """Returns the scalar mean of ‖s' − f_i(s, a)‖ over the ensemble and the batch.

    Args:
        predictions: f_i(s, a), one [batch, d] per ensemble member.
        next_obs: s', [batch, d].
    """
    return jnp.stack([compute_prediction_error(member, next_obs) for member in predictions]).mean()


def compute_disagreement_reward(predictions: Sequence[Array]) -> Array:
    """Returns the unbiased Var_i f_i(s, a), averaged over d: [batch].

    Args:
        predictions: f_i(s, a), one [batch, d] for each of at least two ensemble members.
    """
    stacked = jnp.stack(predictions)
    chex.assert_rank(stacked, 3)
    chex.assert_axis_dimension_gt(stacked, 0, 1)
    return stacked.var(0, ddof=1).mean(-1)


class Disagreement(LearnedReward):
    members: Annotated[Count, Ge(2)] = 5  # The number of forward models.

    def model(self, key: Key, spec: Spec) -> list[Network]:
        sizes = spec.obs_size + spec.action_size, self.width, spec.obs_size
        return [mlp(key, *sizes) for key in jax.random.split(key, self.members)]

    def loss(self, model: list[Network], batch: Batch, key: Key) -> Array:
        predictions = [member(batch.obs, batch.action) for member in model]
        return compute_disagreement_loss(predictions, batch.next_obs)

    def reward(self, state: TrainState[list[Network]], batch: Batch, key: Key) -> Array:
        predictions = [member(batch.obs, batch.action) for member in state.model]
        return compute_disagreement_reward(predictions)
