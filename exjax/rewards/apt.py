"""APT (Liu and Abbeel, 2021) as in URLB: particle entropy of features that ICM's losses train."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.networks.layers import Trunk
from exjax.networks.model import Network, mlp
from exjax.rewards.base import SingleStateReward
from exjax.rewards.icm import compute_prediction_error
from exjax.rewards.knn import ParticleReward, Particles
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Spec


class APTModel(NamedTuple):
    encoder: Network
    forward: Network
    inverse: Network


def compute_apt_loss(
    predicted_features: Array, next_features: Array, predicted_actions: Array, actions: Array
) -> Array:
    """Returns the scalar E[‖φ(s') − f(φ(s), a)‖ + ‖a − g(φ(s), φ(s'))‖].

    Args:
        predicted_features: The forward model's output f(φ(s), a), [batch, features].
        next_features: φ(s'), [batch, features].
        predicted_actions: The inverse model's output g(φ(s), φ(s')), [batch, action_size].
        actions: a, [batch, action_size].
    """
    forward_error = compute_prediction_error(predicted_features, next_features)
    inverse_error = compute_prediction_error(predicted_actions, actions)
    chex.assert_equal_shape([forward_error, inverse_error])
    return jnp.mean(forward_error + inverse_error)


class APT(SingleStateReward, ParticleReward):
    neighbours: Particles = 12
    features: Count = 512  # The dimension of the encoder's output.

    def model(self, key: Key, spec: Spec) -> APTModel:
        keys, size = jax.random.split(key, 3), self.features
        return APTModel(
            encoder=Network.create(Trunk(size), keys[0], jnp.zeros(spec.obs_size)),
            forward=mlp(keys[1], size + spec.action_size, self.width, size),
            inverse=mlp(keys[2], 2 * size, self.width, spec.action_size),
        )

    def encode_states(self, model: APTModel, states: Array) -> Array:
        return model.encoder(states)

    def loss(self, model: APTModel, batch: Batch, key: Key) -> Array:
        features, next_features = model.encoder(batch.obs), model.encoder(batch.next_obs)
        predicted_features = model.forward(features, batch.action)
        predicted_actions = jnp.tanh(model.inverse(features, next_features))
        return compute_apt_loss(predicted_features, next_features, predicted_actions, batch.action)
