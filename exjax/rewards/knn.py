"""Nearest neighbors, and the entropy rewards built on them."""

import abc
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import chex
import jax
import jax.numpy as jnp
from annotated_types import Ge
from flax import struct

from exjax.errors import InputError
from exjax.networks.model import TrainState
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import LearnedReward, Reward, get_uniform_batch
from exjax.settings import Count, NonNegative
from exjax.types import Array, Batch, Key, Metrics, Spec

#: A neighbor count that includes the point itself.
Particles = Annotated[Count, Ge(2)]
DistanceUnit = Literal["one", "mean", "deviation"]


def compute_knn_distances(
    points: Array, reference_points: Array, k: int, mask: Array | bool = True
) -> Array:
    """Returns the Euclidean distances to the `k` nearest reference points, [n, k], nearest first.

    A matrix product ranks them, without an [n, m, d] array. The k distances are then computed
    directly, since the product loses small distances to cancellation.

    Args:
        points: [n, d].
        reference_points: [m, d].
        k: The neighbor count.
        mask: The eligible pairs, [n, m]. A row with fewer than `k` is padded with infinity.
    """
    chex.assert_rank([points, reference_points], 2)
    chex.assert_equal_shape_suffix([points, reference_points], 1)
    center = reference_points.mean(0)
    points, reference_points = points - center, reference_points - center
    products = jnp.matmul(2 * points, reference_points.T, precision="highest")
    similarity = products - jnp.sum(reference_points**2, -1)
    top_similarity, index = jax.lax.top_k(jnp.where(mask, similarity, -jnp.inf), k)
    distances = jnp.linalg.norm(points[:, None] - reference_points[index], axis=-1)
    return jnp.where(top_similarity > -jnp.inf, distances, jnp.inf)


def make_neighbor_mask(batch: Batch) -> Array:
    """Returns [batch, reference batch] booleans, false only where a row meets itself."""
    shape = len(batch.obs), len(get_uniform_batch(batch).obs)
    return (
        ~jnp.eye(*shape, dtype=bool) if get_uniform_batch(batch) is batch else jnp.ones(shape, bool)
    )


def compute_kth_neighbor_reward(distances: Array) -> Array:
    """Returns MEPOL's and RE3's reward log(1 + d_k), [batch], for k-NN `distances` [batch, k]."""
    chex.assert_rank(distances, 2)
    return jnp.log1p(distances.max(-1))


def compute_particle_entropy(distances: Array, clip: float | Array = 0.0) -> Array:
    """Returns APT's and CIC's reward log(1 + Σ_j max(d_j − c, 0)/k), [batch].

    Args:
        distances: d_j, [batch, k − 1]. The k-th particle is the point itself, at distance 0.
        clip: c.
    """
    chex.assert_rank(distances, 2)
    return jnp.log1p(jnp.maximum(distances - clip, 0).sum(-1) / (distances.shape[-1] + 1))


class NeighbourReward(Reward):
    """A reward based on distances to the nearest neighbors in the uniform batch."""

    neighbours: Count  # k, the number of nearest neighbors.

    def check_batch(self, size: int) -> None:
        if size <= self.neighbours:
            raise InputError(f"batch_size={size} must exceed reward.neighbours={self.neighbours}")

    def compute_distances(
        self, encode: Callable[[Array], Array], batch: Batch, k: int, mask: Array | bool = True
    ) -> Array:
        """Returns distances [batch, k] from encoded states to the nearest in the uniform batch."""
        points, reference_points = (
            encode(self.get_states(b)) for b in (batch, get_uniform_batch(batch))
        )
        return compute_knn_distances(points, reference_points, k, make_neighbor_mask(batch) & mask)


class ParticleState(struct.PyTreeNode):
    train_state: TrainState[Any]
    distances: RunningStatistics


class ParticleReward(NeighbourReward, LearnedReward):
    """The particle entropy of learned features."""

    neighbours: Particles  # k, the number of nearest neighbors, including the point itself.
    #: Divides distances by 1, or by their running mean or standard deviation.
    distance_unit: DistanceUnit = "one"
    clip: NonNegative = 0.0  # Subtracted from each scaled distance, with a floor of 0.

    @abc.abstractmethod
    def encode_states(self, model: Any, states: Array) -> Array:
        """Returns the features of `states`, [batch, features]."""

    def init(self, key: Key, spec: Spec) -> ParticleState:
        return ParticleState(super().init(key, spec), RunningStatistics.create())

    def update(self, state: ParticleState, batch: Batch, key: Key) -> tuple[ParticleState, Metrics]:
        train_state, metrics = super().update(state.train_state, batch, key)
        if self.distance_unit == "one":
            return state.replace(train_state=train_state), metrics
        distances = jnp.pad(
            self._compute_feature_distances(train_state.model, batch), ((0, 0), (1, 0))
        )
        return ParticleState(train_state, state.distances.update(distances.ravel())), metrics

    def reward(self, state: ParticleState, batch: Batch, key: Key) -> Array:
        return compute_particle_entropy(self.compute_scaled_distances(state, batch), self.clip)

    def compute_scaled_distances(
        self, state: ParticleState, batch: Batch, mask: Array | bool = True
    ) -> Array:
        """Returns the distances [batch, k − 1] to the other particles, in `distance_unit`."""
        moments = state.distances
        mean = jnp.where(moments.batch_count > 0, moments.mean + 1e-8, 1.0)
        scales = {"one": jnp.ones(()), "mean": mean, "deviation": moments.deviation}
        distances = self._compute_feature_distances(state.train_state.model, batch, mask)
        return distances / scales[self.distance_unit]

    def _compute_feature_distances(
        self, model: Any, batch: Batch, mask: Array | bool = True
    ) -> Array:
        encode = functools.partial(self.encode_states, model)
        return self.compute_distances(encode, batch, self.neighbours - 1, mask)
