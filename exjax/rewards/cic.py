"""CIC (Laskin et al., 2022): particle entropy of features that match transitions to skills."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.networks.layers import normalize_l2
from exjax.networks.model import Network, mlp
from exjax.rewards.knn import DistanceUnit, ParticleReward, Particles
from exjax.rewards.skills import SkillCount, Skills
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Spec


class CICEncoders(NamedTuple):
    state: Network
    transition: Network
    skill: Network


def compute_info_nce_loss(queries: Array, keys: Array, temperature: float | Array) -> Array:
    """Returns the scalar −E_i log softmax_j(cos(q_i, k_j)/τ)[i].

    Args:
        queries: q, [batch, d]. In CIC, the encoded skills.
        keys: k, [batch, d], where row i is the positive of query i. In CIC, encoded transitions.
        temperature: τ.
    """
    chex.assert_rank(queries, 2)
    chex.assert_equal_shape([queries, keys])
    queries, keys = normalize_l2(queries) / temperature, normalize_l2(keys)
    return jnp.mean(jax.nn.logsumexp(queries @ keys.T, -1) - jnp.sum(queries * keys, -1))


class CIC(ParticleReward):
    skill_size: SkillCount = 64  # The dimension of the skill, which is uniform in [0, 1].
    skill_period: Count = 50  # Steps between resamplings of the skill.
    temperature: Positive = 0.5  # Temperature of the InfoNCE loss.
    neighbours: Particles = 16
    distance_unit: DistanceUnit = "deviation"
    clip: NonNegative = 5e-4

    @property
    def skills(self) -> Skills:
        return Skills("cube", self.skill_size, self.skill_period, on_task="middle")

    def model(self, key: Key, spec: Spec) -> Any:
        size = self.skill_size
        keys, input_sizes = jax.random.split(key, 3), (spec.obs_size, 2 * size, size)
        networks = [
            mlp(network_key, input_size, self.width, self.width, size)
            for network_key, input_size in zip(keys, input_sizes, strict=True)
        ]
        return CICEncoders(*networks)

    def encode_states(self, model: Any, states: Array) -> Array:
        return model.state(states)

    def loss(self, model: Any, batch: Batch, key: Key) -> Array:
        transitions = model.transition(model.state(batch.obs), model.state(batch.next_obs))
        skills = model.skill(batch.extras["skill"])
        return compute_info_nce_loss(skills, transitions, self.temperature)
