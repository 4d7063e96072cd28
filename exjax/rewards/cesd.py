"""CeSD (Bai et al., 2024): each skill explores its own cluster of states, with its own critic."""

from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from exjax.learners.base import CriticFactory
from exjax.networks.layers import (
    Trunk,
    apply_layer_norm,
    init_orthogonal,
    make_fan_in_initializer,
    normalize_l2,
)
from exjax.rewards.base import get_uniform_batch
from exjax.rewards.cic import CIC, CICEncoders
from exjax.rewards.knn import ParticleState, compute_particle_entropy
from exjax.rewards.skills import SkillCount, Skills
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Spec


class PerSkillCritic(nn.Module):
    """Separate heads per skill on a skill-independent trunk. `member` defaults to the skill."""

    width: int
    heads: int
    use_layer_norm: bool
    members: int
    head_width: int

    @nn.compact
    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        obs, skill = obs[..., : -self.members], obs[..., -self.members :]
        shape = (self.heads, self.members, self.head_width)
        trunk = Trunk(self.width, name="trunk")(obs, action)
        hidden = nn.DenseGeneral(shape, kernel_init=make_fan_in_initializer(self.width))(trunk)
        hidden = nn.relu(apply_layer_norm(hidden) if self.use_layer_norm else hidden)
        weights = self.param("weights", make_fan_in_initializer(self.head_width), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[:2])
        values = jnp.sum(hidden * weights, -1) + bias
        return jnp.einsum("bhm,bm->hb", values, skill if member is None else member)


class CeSDModel(NamedTuple):
    encoders: CICEncoders
    prototypes: Array


def compute_sinkhorn_assignments(logits: Array, iterations: int) -> Array:
    """Returns soft assignments [batch, clusters] that give each cluster an equal total weight.

    Each of the `iterations` normalizes the columns of exp(`logits`), then the rows.
    """
    chex.assert_rank(logits, 2)
    for _ in range(iterations):
        logits = jax.nn.log_softmax(jax.nn.log_softmax(logits, axis=0), axis=1)
    return jnp.exp(logits)


def compute_cesd_cluster_loss(logits: Array, next_logits: Array, sinkhorn_steps: int) -> Array:
    """Returns the scalar −E Σ_c q(c | s')·log p(c | s), with no gradient through q.

    Args:
        logits: Of p(c | s), [batch, clusters].
        next_logits: The same at s'. q is their Sinkhorn assignment.
        sinkhorn_steps: The number of Sinkhorn iterations.
    """
    chex.assert_equal_shape([logits, next_logits])
    targets = jax.lax.stop_gradient(compute_sinkhorn_assignments(next_logits, sinkhorn_steps))
    return -jnp.sum(targets * jax.nn.log_softmax(logits), -1).mean()


def compute_cesd_reward(
    distances: Array,
    clusters: Array,
    reference_clusters: Array,
    reference_skills: Array,
    clip: float | Array = 5e-4,
    purity_weight: float | Array = 1.0,
) -> Array:
    """Returns the particle entropy + α/(1 + n), [batch], or 0 in a cluster of at most k rows.

    n counts the reference rows in the cluster whose skill is not the cluster's.

    Args:
        distances: To the nearest reference rows of the same cluster, [batch, k − 1].
        clusters: One-hot, [batch, skills].
        reference_clusters: One-hot, [reference batch, skills].
        reference_skills: One-hot, [reference batch, skills].
        clip: As in `compute_particle_entropy`.
        purity_weight: α.
    """
    chex.assert_equal_shape([reference_clusters, reference_skills])
    chex.assert_shape(clusters, (len(distances), reference_clusters.shape[-1]))
    mismatch_counts = jnp.sum(reference_clusters * (1 - reference_skills), 0)
    reward = compute_particle_entropy(distances, clip)
    reward += purity_weight / (1 + clusters @ mismatch_counts)
    cluster_sizes = clusters @ reference_clusters.sum(0)
    return jnp.where(cluster_sizes > distances.shape[-1] + 1, reward, 0.0)


class CeSD(CIC):
    skill_size: SkillCount = 16  # The number of skills, and of clusters.
    cluster_temperature: Positive = 0.1  # Temperature of the softmax over clusters.
    sinkhorn_steps: Count = 6  # Sinkhorn iterations for the cluster targets.
    purity_weight: NonNegative = 1.0  # Weight of the bonus for clusters with few other skills.
    trunk_width: Count = 512  # Width of the critic's trunk. It replaces agent.critic_width.
    head_width: Count = 1024  # Width of each skill's critic head.

    @property
    def skills(self) -> Skills:
        return Skills("one_hot", self.skill_size, self.skill_period, on_task="drawn_once")

    @property
    def critic(self) -> CriticFactory:
        sizes = self.skill_size, self.head_width
        return lambda _, heads, use_layer_norm: PerSkillCritic(
            self.trunk_width, heads, use_layer_norm, *sizes
        )

    def model(self, key: Key, spec: Spec) -> CeSDModel:
        encoder_key, prototype_key = jax.random.split(key)
        prototypes = init_orthogonal(prototype_key, (self.skill_size, self.skill_size))
        return CeSDModel(super().model(encoder_key, spec), prototypes)

    def encode_states(self, model: CeSDModel, states: Array) -> Array:
        return model.encoders.state(states)

    def compute_logits(self, model: CeSDModel, states: Array) -> Array:
        """Returns cos(φ(s), prototype)/temperature, [batch, skills], with no gradient to φ."""
        features = jax.lax.stop_gradient(normalize_l2(self.encode_states(model, states)))
        return features @ normalize_l2(model.prototypes).T / self.cluster_temperature

    def loss(self, model: CeSDModel, batch: Batch, key: Key) -> Array:
        logits, next_logits = (self.compute_logits(model, s) for s in (batch.obs, batch.next_obs))
        cluster_loss = compute_cesd_cluster_loss(logits, next_logits, self.sinkhorn_steps)
        return super().loss(model.encoders, batch, key) + cluster_loss

    def sample_clusters(self, state: ParticleState, batch: Batch, key: Key) -> Array:
        """Returns a one-hot sample of each row's cluster, [batch, skills]."""
        index = jax.random.categorical(
            key, self.compute_logits(state.train_state.model, batch.next_obs)
        )
        return jax.nn.one_hot(index, self.skill_size)

    def reward(self, state: ParticleState, batch: Batch, key: Key) -> Array:
        uniform_batch = get_uniform_batch(batch)
        clusters = reference_clusters = self.sample_clusters(state, batch, key)
        if uniform_batch is not batch:
            reference_key = jax.random.fold_in(key, 1)
            reference_clusters = self.sample_clusters(state, uniform_batch, reference_key)
        distances = self.compute_scaled_distances(state, batch, clusters @ reference_clusters.T > 0)
        reference_skills = uniform_batch.extras["skill"]
        return compute_cesd_reward(
            distances, clusters, reference_clusters, reference_skills, self.clip, self.purity_weight
        )

    def label(self, state: ParticleState, batch: Batch, key: Key) -> Batch:
        clusters = self.sample_clusters(state, batch, key)
        return super().label(state, batch, key).with_extras(member=clusters)
