"""BeCL (Yang et al., 2023): a contrastive reward for similar states within a skill."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.data.buffer import Buffer, BufferIndex
from exjax.networks.layers import normalize_l2
from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward, get_uniform_batch
from exjax.rewards.knn import make_neighbor_mask
from exjax.rewards.skills import SkillCount, Skills
from exjax.settings import Count, Positive
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec


class BeCLEncoder(NamedTuple):
    encoder: Network
    head: Network

    def __call__(self, states: Array) -> Array:
        return normalize_l2(self.head(self.encoder(states)))


def _compute_log_ratio(
    features: Array,
    reference_features: Array,
    same_skill: Array,
    mask: Array,
    temperature: float | Array,
) -> tuple[Array, Array]:
    """Returns log ρ and whether each row has a positive, both [batch]."""
    chex.assert_rank(features, 2)
    chex.assert_equal_shape([features, reference_features])
    chex.assert_shape([same_skill, mask], (len(features), len(features)))
    positives, rows = mask & same_skill, jnp.arange(len(features))
    offsets = (rows - rows[:, None]) % len(rows)
    positive_index = jnp.argmin(jnp.where(positives, offsets, len(rows)), -1)
    features = features / temperature
    log_normalizer = jax.nn.logsumexp(features @ reference_features.T, -1, where=mask)
    log_ratio = jnp.sum(features * reference_features[positive_index], -1) - log_normalizer
    return log_ratio, positives.any(-1)


def compute_becl_reward(
    features: Array,
    reference_features: Array,
    same_skill: Array,
    mask: Array,
    temperature: float | Array,
) -> Array:
    """Returns ρ_i = exp(f_i·g_p/τ) / Σ_j exp(f_i·g_j/τ), [batch].

    The positive p is the first eligible row from i on, cyclically, that has the same skill.
    A row without one gets the chance level.

    Args:
        features: f, unit vectors [batch, d].
        reference_features: g, unit vectors [batch, d].
        same_skill: Whether f_i and g_j have the same skill, [batch, batch].
        mask: The eligible pairs (i, j), [batch, batch]. If g is f, exclude the diagonal.
        temperature: τ.
    """
    log_ratio, has_positive = _compute_log_ratio(
        features, reference_features, same_skill, mask, temperature
    )
    return jnp.where(has_positive, jnp.exp(log_ratio), 1 / mask.sum(-1))


def compute_becl_loss(
    features: Array,
    reference_features: Array,
    same_skill: Array,
    mask: Array,
    temperature: float | Array,
) -> Array:
    """Returns the scalar −E log ρ over rows with a positive. See `compute_becl_reward`."""
    log_ratio, has_positive = _compute_log_ratio(
        features, reference_features, same_skill, mask, temperature
    )
    return -jnp.sum(log_ratio, where=has_positive) / jnp.maximum(has_positive.sum(), 1)


class BeCL(LearnedReward):
    skill_size: SkillCount = 16  # The number of skills.
    skill_period: Count = 50  # Steps between resamplings of the skill.
    temperature: Positive = 0.5  # Temperature of the contrastive softmax.
    encoder_steps: Count = 3  # Encoder gradient steps per update, each on its own batch.

    @property
    def skills(self) -> Skills:
        return Skills("one_hot", self.skill_size, self.skill_period, on_task="drawn_once")

    def model(self, key: Key, spec: Spec) -> BeCLEncoder:
        keys, size = jax.random.split(key), self.skill_size
        encoder = mlp(keys[0], spec.obs_size, self.width, self.width, size)
        return BeCLEncoder(encoder, mlp(keys[1], size, self.width, size))

    def loss(self, model: BeCLEncoder, batch: Batch, key: Key) -> Array:
        return compute_becl_loss(*_make_contrastive_inputs(model, batch), self.temperature)

    def reward(self, state: TrainState[BeCLEncoder], batch: Batch, key: Key) -> Array:
        return compute_becl_reward(*_make_contrastive_inputs(state.model, batch), self.temperature)

    def gather(
        self, buffer: Buffer, index: BufferIndex, draw: Callable[[Key], Batch], key: Key
    ) -> dict[str, PyTree]:
        keys = jax.random.split(key, self.encoder_steps - 1)
        return {"extra_batches": [draw(batch_key) for batch_key in keys]}

    def update(
        self, state: TrainState[BeCLEncoder], batch: Batch, key: Key
    ) -> tuple[TrainState[BeCLEncoder], Metrics]:
        for extra_batch in batch.extras["extra_batches"]:
            state, _ = super().update(state, extra_batch, key)
        return super().update(state, batch, key)


def _make_contrastive_inputs(model: BeCLEncoder, batch: Batch) -> tuple[Array, Array, Array, Array]:
    """Returns the array arguments of `compute_becl_reward`."""
    uniform_batch = get_uniform_batch(batch)
    same_skill = batch.extras["skill"] @ uniform_batch.extras["skill"].T > 0
    features, reference_features = model(batch.next_obs), model(uniform_batch.next_obs)
    return features, reference_features, same_skill, make_neighbor_mask(batch)
