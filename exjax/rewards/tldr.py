"""TLDR's exploration reward: the gain in novelty, measured in temporal distance."""

from typing import ClassVar

import chex
import jax.numpy as jnp

from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import get_uniform_batch
from exjax.rewards.knn import NeighbourReward, compute_knn_distances
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Metrics, Spec


def novelty(distances: Array, unit: float | Array) -> Array:
    """Returns ρ = log(1 + mean_j max(δ_j/m − 0.0001, 0)), [...].

    Args:
        distances: δ_j, from φ(s) to its nearest neighbors, [..., k].
        unit: m, a scalar such as the running mean of δ.
    """
    chex.assert_is_broadcastable(jnp.shape(unit), jnp.shape(distances))
    return jnp.log1p(jnp.maximum(distances / unit - 1e-4, 0).mean(-1))


def compute_tldr_reward(distances: Array, distance_scale: float | Array) -> Array:
    """Returns ρ(φ(s')) − ρ(φ(s)), [batch], where ρ is `novelty`.

    Args:
        distances: The k-NN distances of φ(s) and of φ(s'), [2, batch, k].
        distance_scale: m in `novelty`.
    """
    chex.assert_shape(distances, (2, None, None))
    rho, next_rho = novelty(distances, distance_scale)
    return next_rho - rho


class TemporalNovelty(NeighbourReward):
    """Batches hold φ(s) in place of s. A point among the references is its own neighbor."""

    neighbours: Count = 12

    uses_temporal_embedding: ClassVar[bool] = True

    def init(self, key: Key, spec: Spec) -> RunningStatistics:
        """Returns the running statistics of the distances, whose mean is m."""
        return RunningStatistics.create()

    def update(
        self, state: RunningStatistics, batch: Batch, key: Key
    ) -> tuple[RunningStatistics, Metrics]:
        return state.update(self._compute_transition_distances(batch).ravel()), {}

    def reward(self, state: RunningStatistics, batch: Batch, key: Key) -> Array:
        return compute_tldr_reward(self._compute_transition_distances(batch), state.mean + 1e-8)

    def novelty(self, state: RunningStatistics, batch: Batch, key: Key) -> Array:
        reference_points = get_uniform_batch(batch).next_obs
        return novelty(
            compute_knn_distances(batch.next_obs, reference_points, self.neighbours), 1.0
        )

    def _compute_transition_distances(self, batch: Batch) -> Array:
        """Returns the k-NN distances of `obs` and of `next_obs` among `obs`, [2, batch, k]."""
        points = jnp.vstack([batch.obs, batch.next_obs])
        distances = compute_knn_distances(points, batch.obs, self.neighbours)
        return distances.reshape(2, -1, self.neighbours)
