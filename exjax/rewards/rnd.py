"""RND (Burda et al., 2019): the error in predicting a fixed random network's output."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward, Scaling, SingleStateReward, get_uniform_batch
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Spec


class RNDNetworks(NamedTuple):
    predictor: Network
    target: Network


def compute_rnd_error(
    predictor: Callable[[Array], Array],
    target: Callable[[Array], Array],
    states: Array,
    reference_states: Array,
) -> Array:
    """Returns mean_j (f_j(x) − f̂_j(x))², [batch]: the reward. Its batch mean is the loss.

    Args:
        predictor: f̂, from [batch, d] to [batch, features].
        target: The fixed random f, which gets no gradient.
        states: [batch, d]. x is these, standardized and clipped to ±5.
        reference_states: The sample whose mean and variance standardize them, [n, d].
    """
    chex.assert_rank([states, reference_states], 2)
    chex.assert_equal_shape_suffix([states, reference_states], 1)
    x = (states - reference_states.mean(0)) / jnp.sqrt(reference_states.var(0) + 1e-5)
    x = jnp.clip(x, -5, 5)
    expected, predicted = jax.lax.stop_gradient(target(x)), predictor(x)
    chex.assert_equal_shape([expected, predicted])
    return jnp.mean((expected - predicted) ** 2, -1)


class RND(SingleStateReward, LearnedReward):
    scaling: Scaling = "divide"
    features: Count = 512  # The dimension of both networks' output.

    def model(self, key: Key, spec: Spec) -> RNDNetworks:
        sizes = spec.obs_size, self.width, self.width, self.features
        return RNDNetworks(*(mlp(key, *sizes) for key in jax.random.split(key)))

    def _compute_error(self, model: RNDNetworks, batch: Batch) -> Array:
        states, reference_states = self.get_states(batch), self.get_states(get_uniform_batch(batch))
        return compute_rnd_error(model.predictor, model.target, states, reference_states)

    def loss(self, model: RNDNetworks, batch: Batch, key: Key) -> Array:
        return self._compute_error(model, batch).mean()

    def reward(self, state: TrainState[RNDNetworks], batch: Batch, key: Key) -> Array:
        return self._compute_error(state.model, batch)
