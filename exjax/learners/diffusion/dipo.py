"""DIPO (Yang et al., 2023): move the data's actions up Q's gradient, and clone them."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from exjax.diffusion.denoising import compute_diffusion_bc_loss
from exjax.learners.diffusion.base import SingleLossDiffusionLearner
from exjax.learners.iql import IQLState
from exjax.networks.model import Network
from exjax.settings import Count, Positive
from exjax.types import Array, Batch, Key, PyTree


def refine_actions(
    critic: Callable[[Array, Array], Array],
    obs: Array,
    actions: Array,
    steps: int,
    learning_rate: float | Array,
    max_norm: float | Array,
) -> Array:
    """Returns `actions` after steps of a new Adam up Σ min_j Q_j(s, a), clipped to [-1, 1].

    Args:
        critic: Q, from `obs` and actions to [heads, batch].
        obs: s, [batch, obs_size].
        actions: The initial actions, [batch, action_size].
        steps: The number of steps.
        learning_rate: Adam's learning rate.
        max_norm: The whole batch's gradient is clipped to `max_norm`·action_size.
    """
    chex.assert_shape(actions, (len(obs), None))
    clip = optax.clip_by_global_norm(max_norm * actions.shape[-1])
    adam = optax.chain(clip, optax.scale_by_adam(eps=1e-5))

    def update_actions(_: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        actions, adam_state = carry
        gradient = jax.grad(lambda a: critic(obs, a).min(0).sum())(actions)
        direction, adam_state = adam.update(gradient, adam_state)
        return jnp.clip(actions + learning_rate * direction, -1, 1), adam_state

    return jax.lax.fori_loop(0, steps, update_actions, (actions, adam.init(actions)))[0]


class DIPO(SingleLossDiffusionLearner):
    ascent_steps: Count = 20  # Gradient ascent steps on each action.
    ascent_rate: Positive = 0.03  # Adam's learning rate for those steps.
    max_norm: Positive = 0.1  # Bound on the norm of the batch's gradient, per action dimension.

    def loss(self, policy: Network, critics: IQLState, batch: Batch, key: Key) -> Array:
        settings = self.ascent_steps, self.ascent_rate, self.max_norm
        improved_actions = refine_actions(critics.q.model, batch.obs, batch.action, *settings)
        return compute_diffusion_bc_loss(policy, batch.obs, improved_actions, key)
