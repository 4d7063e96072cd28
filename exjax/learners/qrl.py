"""QRL (Wang et al., 2023): the critic is a learned quasimetric, and there are no rewards."""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from exjax.learners.base import DEFAULT_OPTIONS, InitOptions
from exjax.learners.sac import MaxEntropyLearner, SACPolicyState
from exjax.learners.temporal_distance import spread_loss
from exjax.networks.layers import MLP
from exjax.networks.model import Network, TrainState, mlp
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Metrics


def compute_union_length(low: Array, high: Array) -> Array:
    """Returns the length of ∪_i [low_i, max(low_i, high_i)], of shape [...].

    Args:
        low: The intervals' starts, [..., intervals].
        high: Their ends, of the same shape.
    """
    chex.assert_equal_shape([low, high])
    high = jnp.maximum(low, high)
    # Each interval adds its part beyond all that start earlier. On a CPU this beats sorting.
    order = jnp.arange(low.shape[-1])
    own_low, other_low = low[..., :, None], low[..., None, :]
    earlier = (other_low < own_low) | ((other_low == own_low) & (order < order[:, None]))
    covered = jnp.where(earlier, high[..., None, :], own_low).max(-1)
    return nn.relu(high - jnp.maximum(low, covered)).sum(-1)


class IntervalQuasimetricEmbedding(nn.Module):
    """IQE (Wang and Isola, 2022): a learned mix of the largest and the mean component."""

    width: int
    components: int
    intervals: int

    @nn.compact
    def __call__(self, start: Array, end: Array) -> Array:
        points = MLP((self.width, self.components * self.intervals))(jnp.stack([start, end]))
        lengths = compute_union_length(*points.reshape(*points.shape[:-1], self.components, -1))
        max_weight = nn.sigmoid(self.param("mix", nn.initializers.constant(-1.0), ()))
        return max_weight * lengths.max(-1) + (1 - max_weight) * lengths.mean(-1)


class Quasimetric(NamedTuple):
    encoder: Network
    dynamics: Network
    distance: Network

    def predict_next_latent(self, latent: Array, action: Array) -> Array:
        return latent + self.dynamics(latent, action)


def compute_qrl_critic_loss(
    critic: Quasimetric,
    obs: Array,
    action: Array,
    next_obs: Array,
    multiplier: float | Array,
    horizon: float | Array,
    softplus_scale: float | Array,
    tolerance: float | Array,
    dynamics_weight: float | Array,
) -> tuple[Array, Array]:
    """Returns the scalars spread(d(z, g)) + λ·v + w·mean(d(ẑ', z')² + d(z', ẑ')²)/2 and v.

    z and z' encode s and s', ẑ' is the predicted z', and g is the previous row's z'. The
    constraint's violation is v = mean relu(d(z, z') − 1)² − ε².

    Args:
        critic: The encoder, the latent dynamics and d. Each may be any callable.
        obs: s, [batch, obs_size].
        action: a, [batch, action_size].
        next_obs: s', [batch, obs_size].
        multiplier: The scalar λ.
        horizon: As in `spread_loss`.
        softplus_scale: As in `spread_loss`.
        tolerance: ε.
        dynamics_weight: w.
    """
    chex.assert_equal_shape([obs, next_obs])
    chex.assert_shape([obs, action, multiplier], [(None, None), (len(obs), None), ()])
    latent, next_latent = critic.encoder(obs), critic.encoder(next_obs)
    predicted, goals = critic.predict_next_latent(latent, action), jnp.roll(next_latent, 1, axis=0)
    goal_distance, step_distance, forward_error, backward_error = critic.distance(
        jnp.stack([latent, latent, predicted, next_latent]),
        jnp.stack([goals, next_latent, next_latent, predicted]),
    )
    violation = jnp.mean(nn.relu(step_distance - 1) ** 2) - tolerance**2
    dynamics = jnp.mean(forward_error**2 + backward_error**2) / 2
    spread = spread_loss(goal_distance, horizon, softplus_scale)
    return spread + multiplier * violation + dynamics_weight * dynamics, violation


def compute_qrl_multiplier_loss(raw_multipliers: Array, violations: Array) -> Array:
    """Returns the scalar −Σ_j softplus(x_j)·v_j, so λ_j rises while its constraint is violated.

    Args:
        raw_multipliers: x, where λ = softplus(x), [critics].
        violations: v from `compute_qrl_critic_loss`, [critics].
    """
    chex.assert_shape([raw_multipliers, violations], (len(violations),))
    return -nn.softplus(raw_multipliers) @ violations


def compute_qrl_value(
    critics: Sequence[Quasimetric], obs: Array, goal: Array, action: Array
) -> Array:
    """Returns −max_j d_j(ẑ'_j, z_j(g)), of shape [batch], where ẑ' is predicted from s and a.

    Args:
        critics: The quasimetrics.
        obs: s, [batch, obs_size].
        goal: g, [batch, obs_size].
        action: a, [batch, action_size].
    """
    chex.assert_equal_shape([obs, goal])
    chex.assert_equal_shape_prefix([obs, action], 1)
    distances = [
        c.distance(c.predict_next_latent(c.encoder(obs), action), c.encoder(goal)) for c in critics
    ]
    return -jnp.stack(distances).max(0)


class QRLState(struct.PyTreeNode):
    policy: SACPolicyState
    critics: TrainState[list[Quasimetric]]
    multipliers: TrainState[Array]  # Before a softplus, one for each critic.
    state_size: int = struct.field(pytree_node=False)


class QRL(MaxEntropyLearner):
    """The first `state_size` inputs are the state's features, and `extras["goal"]` the goal's."""

    critic_width: Count = 512  # Hidden width of the critic.
    critic_heads: Count = 2  # The number of critic heads.
    latent_size: Count = 128  # The dimension of the latent state.
    components: Count = 64  # The number of IQE components.
    intervals: Count = 32  # Intervals per component.
    horizon: NonNegative = 500.0  # The distance at which the spread loss's gradient has halved.
    softplus_scale: Positive = 100.0  # The scale k of the softplus in the spread loss.
    #: ε: the allowed root mean square excess of a step's distance over 1.
    tolerance: Positive = 0.25
    dynamics_weight: NonNegative = 0.1  # Weight of the latent dynamics loss.
    initial_lagrange_multiplier: Positive = 0.01  # The initial λ.
    multiplier_learning_rate: NonNegative = 0.01  # Adam's learning rate for λ.

    uses_reward: ClassVar[bool] = False

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> QRLState:
        size, width, latent = options.state_size or obs_size, self.critic_width, self.latent_size
        distance = IntervalQuasimetricEmbedding(width, self.components, self.intervals)
        actor_key, critic_key = jax.random.split(key)
        critics = [
            Quasimetric(
                mlp(keys[0], size, width, width, latent),
                mlp(keys[1], latent + action_size, width, width, latent),
                Network.create(distance, keys[2], *jnp.zeros((2, latent))),
            )
            for keys in jax.random.split(critic_key, (self.critic_heads, 3))
        ]
        multipliers = jnp.full(
            self.critic_heads, jnp.log(jnp.expm1(self.initial_lagrange_multiplier)), jnp.float32
        )
        policy = self.init_policy(actor_key, obs_size, action_size)
        return QRLState(policy, TrainState.create(critics), TrainState.create(multipliers), size)

    def update(self, state: QRLState, batch: Batch, key: Key) -> tuple[QRLState, Metrics]:
        size = state.state_size
        transitions = batch.replace(obs=batch.obs[:, :size], next_obs=batch.next_obs[:, :size])
        critics, loss, violations = state.critics.minimize_loss_with_aux(
            functools.partial(self._compute_critic_losses, transitions, state.multipliers.model),
            self.learning_rate,
        )
        multipliers, _ = state.multipliers.minimize_loss(
            functools.partial(compute_qrl_multiplier_loss, violations=violations),
            self.multiplier_learning_rate,
        )
        value = functools.partial(
            compute_qrl_value, critics.model, transitions.obs, batch.extras["goal"]
        )
        noise = jax.random.normal(key, batch.action.shape)
        policy, metrics = self.update_policy(state.policy, batch.obs, value, noise)
        return QRLState(policy, critics, multipliers, size), metrics | {"critic_loss": loss}

    def _compute_critic_losses(
        self, batch: Batch, raw_multipliers: Array, critics: list[Quasimetric]
    ) -> tuple[Array, Array]:
        """Returns the total loss, and each critic's violation."""
        transitions = batch.obs, batch.action, batch.next_obs
        settings = self.horizon, self.softplus_scale, self.tolerance, self.dynamics_weight
        results = [
            compute_qrl_critic_loss(critic, *transitions, multiplier, *settings)
            for critic, multiplier in zip(critics, nn.softplus(raw_multipliers), strict=True)
        ]
        losses, violations = jnp.array(results).T
        return losses.sum(), violations
