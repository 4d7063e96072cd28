"""APS (Liu and Abbeel, 2021): particle entropy, plus successor features aligned with a skill."""

import functools

import chex
import flax.linen as nn
import jax.numpy as jnp

from exjax.learners.base import CriticFactory
from exjax.networks.layers import MLP, Trunk, normalize_l2
from exjax.networks.model import Network, mlp
from exjax.rewards.knn import (
    DistanceUnit,
    ParticleReward,
    Particles,
    ParticleState,
    compute_particle_entropy,
)
from exjax.rewards.skills import SkillCount, Skills
from exjax.settings import Count, NonNegative
from exjax.types import Array, Batch, Key, Spec


class SuccessorCritic(nn.Module):
    """Q = w·ψ(s, w, a). The skill w is the last `skill_size` entries of `obs`."""

    width: int
    heads: int
    use_layer_norm: bool
    skill_size: int

    @nn.compact
    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        hidden = Trunk(self.width, name="trunk")(obs, action)
        sizes = self.width, self.skill_size
        psi = jnp.stack([MLP(sizes, self.use_layer_norm)(hidden) for _ in range(self.heads)])
        return jnp.sum(obs[..., -self.skill_size :] * psi, -1)


def compute_skill_alignment(features: Array, skills: Array) -> Array:
    """Returns w·φ/‖φ‖, [batch], for `features` φ and `skills` w, both [batch, skill_size]."""
    chex.assert_equal_shape([features, skills])
    return jnp.sum(skills * normalize_l2(features), -1)


def compute_aps_loss(features: Array, skills: Array) -> Array:
    """Returns the scalar −E w·φ/‖φ‖, for `features` φ and `skills` w, both [batch, skill_size]."""
    return -compute_skill_alignment(features, skills).mean()


def compute_aps_reward(
    distances: Array, features: Array, skills: Array, clip: float | Array = 1e-4
) -> Array:
    """Returns the particle entropy plus w·φ(s')/‖φ(s')‖, [batch].

    Args:
        distances: From φ(s') to its nearest neighbors, [batch, k − 1].
        features: φ(s'), [batch, skill_size].
        skills: w, [batch, skill_size].
        clip: As in `compute_particle_entropy`.
    """
    chex.assert_equal_shape_prefix([distances, features], 1)
    return compute_particle_entropy(distances, clip) + compute_skill_alignment(features, skills)


class APS(ParticleReward):
    skill_size: SkillCount = 10  # The dimension of the skill, a unit vector.
    skill_period: Count = 5  # Steps between resamplings of the skill.
    neighbours: Particles = 12
    distance_unit: DistanceUnit = "mean"
    clip: NonNegative = 1e-4

    @property
    def skills(self) -> Skills:
        return Skills("sphere", self.skill_size, self.skill_period, on_task="fitted")

    @property
    def critic(self) -> CriticFactory:
        return functools.partial(SuccessorCritic, skill_size=self.skill_size)

    def model(self, key: Key, spec: Spec) -> Network:
        return mlp(key, spec.obs_size, self.width, self.width, self.skill_size)

    def encode_states(self, model: Network, states: Array) -> Array:
        return model(states)

    def compute_skill_features(self, state: ParticleState, states: Array) -> Array:
        return normalize_l2(state.train_state.model(states))

    def loss(self, model: Network, batch: Batch, key: Key) -> Array:
        return compute_aps_loss(model(batch.next_obs), batch.extras["skill"])

    def reward(self, state: ParticleState, batch: Batch, key: Key) -> Array:
        distances = self.compute_scaled_distances(state, batch)
        features = state.train_state.model(batch.next_obs)
        return compute_aps_reward(distances, features, batch.extras["skill"], self.clip)
