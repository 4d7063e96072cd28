"""LSD (Park et al., 2022): distance traveled along a skill, under a 1-Lipschitz encoder."""

from typing import NamedTuple

import chex
import jax.numpy as jnp

from exjax.networks.layers import compute_safe_norm, normalize_l2
from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import Reward
from exjax.rewards.skills import SkillCount, Skills, center_one_hot
from exjax.settings import Count, Positive
from exjax.types import Array, Batch, Key, Metrics, Spec

#: For each layer, an estimate of its kernel's top left singular vector.
SingularVectors = dict[str, Array]


class LSDState(NamedTuple):
    phi: TrainState[Network]
    directions: SingularVectors


def run_power_iteration(net: Network, directions: SingularVectors) -> SingularVectors:
    """Returns `directions` after one step of power iteration."""
    kernels = {name: layer["kernel"] for name, layer in net.params.items()}
    return {
        name: normalize_l2(kernel @ (directions[name] @ kernel)) for name, kernel in kernels.items()
    }


def apply_spectral_norm(net: Network, directions: SingularVectors) -> Network:
    """Returns `net` with each kernel divided by its estimated largest singular value."""
    params = {
        name: layer
        | {"kernel": layer["kernel"] / compute_safe_norm(directions[name] @ layer["kernel"])}
        for name, layer in net.params.items()
    }
    return net.replace(params=params)


def compute_lsd_reward(features: Array, next_features: Array, skills: Array) -> Array:
    """Returns (φ(s') − φ(s))·m(z), [batch], where m(z) is 1 at the skill and sums to 0.

    Args:
        features: φ(s), [batch, skills].
        next_features: φ(s'), [batch, skills].
        skills: z, one-hot [batch, skills].
    """
    chex.assert_equal_shape([features, next_features, skills])
    return jnp.sum((next_features - features) * center_one_hot(skills), -1)


class LSD(Reward):
    skill_size: SkillCount = 16  # The number of skills.
    skill_period: Count = 50  # Steps between resamplings of the skill.
    width: Count = 1024  # Hidden width of the encoder.
    learning_rate: Positive = 1e-4  # Adam's learning rate for the encoder.

    @property
    def skills(self) -> Skills:
        return Skills("one_hot", self.skill_size, self.skill_period)

    def init(self, key: Key, spec: Spec) -> LSDState:
        phi = mlp(key, spec.obs_size, self.width, self.width, self.skill_size)
        phi = phi.replace(input_spec=None)  # Spectral normalization needs these very layers.
        initial = {name: jnp.ones(len(layer["kernel"])) for name, layer in phi.params.items()}
        return LSDState(TrainState.create(phi), run_power_iteration(phi, initial))

    def update(self, state: LSDState, batch: Batch, key: Key) -> tuple[LSDState, Metrics]:
        phi, loss = state.phi.minimize_loss(
            lambda net: -self._compute_reward(net, state.directions, batch).mean(),
            self.learning_rate,
        )
        directions = run_power_iteration(phi.model, state.directions)
        return LSDState(phi, directions), {"reward_loss": loss}

    def reward(self, state: LSDState, batch: Batch, key: Key) -> Array:
        return self._compute_reward(state.phi.model, state.directions, batch)

    def _compute_reward(self, net: Network, directions: SingularVectors, batch: Batch) -> Array:
        phi = apply_spectral_norm(net, directions)
        next_features = phi(batch.next_obs)
        return compute_lsd_reward(phi(batch.obs), next_features, batch.extras["skill"])
