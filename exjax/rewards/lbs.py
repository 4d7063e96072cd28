"""LBS (Mazzaglia et al., 2022): the predicted surprise of a latent dynamics model."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward
from exjax.types import Array, Batch, Key, Spec


class LBSModel(NamedTuple):
    prior: Network
    posterior: Network
    decoder: Network
    surprise: Network


def _compute_half_squared_distance(x: Array, y: Array) -> Array:
    """Returns ½‖x − y‖²: the KL of unit-variance Gaussians, or their NLL up to a constant."""
    chex.assert_equal_shape([x, y])
    return jnp.sum((x - y) ** 2, -1) / 2


def compute_lbs_loss(
    posterior_mean: Array,
    prior_mean: Array,
    reconstruction: Array,
    next_obs: Array,
    predicted_kl: Array,
) -> Array:
    """Returns the scalar E[KL + ½‖s' − ŝ'‖² + ½(r − KL)²], where KL = ½‖μ_q − μ_p‖².

    The last term has no gradient through KL.

    Args:
        posterior_mean: μ_q(s, a, s'), [batch, latent].
        prior_mean: μ_p(s, a), [batch, latent].
        reconstruction: ŝ', decoded from μ_q, [batch, d].
        next_obs: s', [batch, d].
        predicted_kl: r(s, a), which is the reward, [batch].
    """
    kl = _compute_half_squared_distance(posterior_mean, prior_mean)
    reconstruction_error = _compute_half_squared_distance(next_obs, reconstruction)
    chex.assert_equal_shape([kl, reconstruction_error, predicted_kl])
    return jnp.mean(kl + reconstruction_error + (predicted_kl - jax.lax.stop_gradient(kl)) ** 2 / 2)


class LBS(LearnedReward):
    def model(self, key: Key, spec: Spec) -> LBSModel:
        keys = jax.random.split(key, 4)
        width = self.width
        input_size = spec.obs_size + spec.action_size
        return LBSModel(
            prior=mlp(keys[0], input_size, width, width),
            posterior=mlp(keys[1], input_size + spec.obs_size, width, width),
            decoder=mlp(keys[2], width, width, spec.obs_size),
            surprise=mlp(keys[3], input_size, width, 1),
        )

    def loss(self, model: LBSModel, batch: Batch, key: Key) -> Array:
        latent = model.posterior(batch.obs, batch.action, batch.next_obs)
        prior_mean = model.prior(batch.obs, batch.action)
        reconstruction = model.decoder(latent)
        predicted_kl = model.surprise(batch.obs, batch.action)[:, 0]
        return compute_lbs_loss(latent, prior_mean, reconstruction, batch.next_obs, predicted_kl)

    def reward(self, state: TrainState[LBSModel], batch: Batch, key: Key) -> Array:
        return state.model.surprise(batch.obs, batch.action)[:, 0]
