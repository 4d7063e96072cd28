"""SMM (Lee et al., 2019), with a uniform target: skills whose states are rare and distinct."""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import SingleStateReward
from exjax.rewards.skills import (
    SkillCount,
    Skills,
    compute_discriminator_loss,
    compute_log_likelihood,
)
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Metrics, Spec


class VAE(NamedTuple):
    encoder: Network
    decoder: Network


class SMMState(NamedTuple):
    discriminator: TrainState[Network]
    vae: TrainState[VAE]


def compute_vae_terms(
    encoder: Callable[[Array], Array], decoder: Callable[[Array], Array], x: Array, key: Key
) -> tuple[Array, Array]:
    """Returns (x − x̂)² for one sampled code, [batch, d], and KL(q(code | x) ‖ N(0, I)), [batch].

    Args:
        encoder: From [batch, d] to the code's mean and log variance, [batch, 2·code_size].
        decoder: From [batch, code_size] to x̂, [batch, d].
        x: [batch, d].
        key: For sampling the code.
    """
    mean, log_variance = jnp.split(encoder(x), 2, axis=-1)
    code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    kl = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance, -1) / 2
    reconstruction = decoder(code)
    chex.assert_equal_shape([x, reconstruction])
    return (x - reconstruction) ** 2, kl


def compute_vae_loss(squared_error: Array, kl: Array, kl_weight: float | Array = 0.5) -> Array:
    """Returns the scalar mean (x − x̂)² + β·E KL, for `squared_error` [batch, d], `kl` [batch]."""
    chex.assert_shape(kl, squared_error.shape[:-1])
    return squared_error.mean() + kl_weight * kl.mean()


def compute_smm_reward(squared_error: Array, logits: Array, skills: Array) -> Array:
    """Returns −log ρ(s | z) + log q(z | s) − log p(z) for a uniform p, [batch].

    Args:
        squared_error: The VAE's, [batch, d]. Its sum over d estimates −log ρ(s | z).
        logits: The discriminator's output, [batch, skills].
        skills: z, one-hot [batch, skills].
    """
    log_q = compute_log_likelihood(logits, skills)
    chex.assert_shape(log_q, squared_error.shape[:-1])
    return squared_error.sum(-1) + log_q + math.log(logits.shape[-1])


class SMM(SingleStateReward):
    skill_size: SkillCount = 4  # The number of skills.
    width: Count = 1024  # Hidden width of the discriminator.
    learning_rate: Positive = 1e-3  # Adam's learning rate for the discriminator.
    vae_width: Count = 150  # Hidden width of the VAE.
    vae_learning_rate: Positive = 1e-2  # Adam's learning rate for the VAE.
    code_size: Count = 128  # The dimension of the VAE's latent code.
    kl_weight: NonNegative = 0.5  # Weight of the KL term in the VAE's loss.

    @property
    def skills(self) -> Skills:
        return Skills("one_hot", self.skill_size, period=None)

    def init(self, key: Key, spec: Spec) -> SMMState:
        keys, size = jax.random.split(key, 3), spec.obs_size + self.skill_size
        discriminator = mlp(keys[0], spec.obs_size, self.width, self.width, self.skill_size)
        encoder = mlp(keys[1], size, self.vae_width, self.vae_width, 2 * self.code_size)
        decoder = mlp(keys[2], self.code_size, self.vae_width, self.vae_width, size)
        return SMMState(TrainState.create(discriminator), TrainState.create(VAE(encoder, decoder)))

    def update(self, state: SMMState, batch: Batch, key: Key) -> tuple[SMMState, Metrics]:
        states, skills = self.get_states(batch), batch.extras["skill"]
        x = jnp.concatenate([states, skills], -1)
        vae, vae_loss = state.vae.minimize_loss(
            lambda model: compute_vae_loss(
                *compute_vae_terms(model.encoder, model.decoder, x, key), self.kl_weight
            ),
            self.vae_learning_rate,
        )
        discriminator, loss = state.discriminator.minimize_loss(
            lambda net: compute_discriminator_loss(net(states), skills), self.learning_rate
        )
        return SMMState(discriminator, vae), {"reward_loss": loss, "vae_loss": vae_loss}

    def reward(self, state: SMMState, batch: Batch, key: Key) -> Array:
        states, skills, vae = self.get_states(batch), batch.extras["skill"], state.vae.model
        x = jnp.concatenate([states, skills], -1)
        squared_error, _ = compute_vae_terms(vae.encoder, vae.decoder, x, key)
        return compute_smm_reward(squared_error, state.discriminator.model(states), skills)
