"""Diffusion Q-learning (Wang et al., 2023): cloning, plus Q's gradient through the sampler."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from exjax.diffusion.denoising import compute_diffusion_bc_loss, condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.learners.diffusion.base import SingleLossDiffusionLearner
from exjax.learners.iql import IQLState
from exjax.networks.model import Network
from exjax.settings import NonNegative
from exjax.types import Array, Batch, Key


def compute_relative_value(q: Array, head: Array | int) -> Array:
    """Returns the scalar mean Q_i / stop_gradient(mean |Q_j|), where j is the head after i.

    Args:
        q: The critic's values, [heads, batch].
        head: The scalar index i.
    """
    chex.assert_rank([q, head], [2, 0])
    magnitude = jax.lax.stop_gradient(jnp.abs(q[(head + 1) % len(q)]).mean())
    return q[head].mean() / (magnitude + 1e-8)


def compute_dql_loss(
    policy: Callable[..., Array],
    critic: Callable[[Array, Array], Array],
    obs: Array,
    action: Array,
    key: Key,
    sampler_steps: int,
    q_weight: float | Array,
) -> Array:
    """Returns the scalar L_BC(s, a) − w·`compute_relative_value`(Q(s, â)), for â ~ policy.

    Args:
        policy: ε̂(a_t, t, condition=obs, key=dropout key or None), of the shape of a_t.
        critic: Q, from `obs` and actions to [heads, batch].
        obs: s, [batch, obs_size].
        action: The data's actions a, [batch, action_size].
        key: For the cloning noise, â and the choice of head.
        sampler_steps: The number of denoiser calls that sample â.
        q_weight: The scalar w.
    """
    chex.assert_shape(action, (len(obs), None))
    clone_key, action_key, head_key = jax.random.split(key, 3)
    q = critic(
        obs,
        sample_actions(condition_denoiser(policy, obs), action_key, action.shape, sampler_steps),
    )
    value = compute_relative_value(q, jax.random.randint(head_key, (), 0, len(q)))
    return compute_diffusion_bc_loss(policy, obs, action, clone_key) - q_weight * value


class DQL(SingleLossDiffusionLearner):
    q_weight: NonNegative = 1.0  # Weight of the Q term relative to the cloning loss.

    def loss(self, policy: Network, critics: IQLState, batch: Batch, key: Key) -> Array:
        return compute_dql_loss(
            policy, critics.q.model, batch.obs, batch.action, key, self.sampler_steps, self.q_weight
        )
