"""SAGE's second stage: an action-conditioned latent dynamics model, whose error is the energy."""

import functools
from collections.abc import Callable
from typing import Annotated

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge
from flax import struct

from exjax.errors import InputError
from exjax.networks.layers import apply_layer_norm
from exjax.networks.model import Network, TrainState
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.transformer import Transformer, TransformerConfig
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.sage.jepa import ADAMW, embedding_init
from exjax.settings import STATIC, Count, NonNegative, Settings
from exjax.types import Array, Key

#: (z_0..z_{n−1}, a_0..a_{n−1}) -> ẑ_1..ẑ_n, where ẑ_{t+1} depends only on steps up to t.
Dynamics = Callable[[Array, Array], Array]


def step_errors(f: Dynamics, latents: Array, actions: Array) -> Array:
    """Returns mean_j |ẑ_{t+1} − z_{t+1}|_j with teacher forcing, [..., n].

    Args:
        f: The dynamics model, from z_0..z_{n−1} and a_0..a_{n−1} to ẑ_1..ẑ_n.
        latents: z_0..z_n, [..., n + 1, d].
        actions: a_0..a_{n−1}, [..., n, action_size].
    """
    chex.assert_axis_dimension(latents, -2, actions.shape[-2] + 1)
    predicted, target = f(latents[..., :-1, :], actions), latents[..., 1:, :]
    chex.assert_equal_shape([predicted, target])
    return jnp.abs(predicted - target).mean(-1)


def rollout_loss(f: Dynamics, latents: Array, actions: Array, steps: int) -> Array:
    """Returns the scalar mean |ẑ_k − z_k|, where `f` runs autoregressively from z_0.

    Args:
        f: As in `step_errors`.
        latents: [batch, n + 1, d].
        actions: [batch, n, action_size].
        steps: k, at most n.
    """
    chex.assert_rank([latents, actions], 3)
    chex.assert_axis_dimension_gt(latents, 1, steps)
    chex.assert_axis_dimension_gteq(actions, 1, steps)
    rollout = latents[:, :1]
    for step in range(1, steps + 1):
        rollout = jnp.concatenate([rollout, f(rollout, actions[:, :step])[:, -1:]], axis=1)
    return jnp.abs(rollout[:, -1] - latents[:, steps]).mean()


def mismatch_loss(f: Dynamics, latents: Array, wrong: Array, margin: float | Array) -> Array:
    """Returns the scalar max(0, m − E), where E is the mean of `step_errors` under wrong actions.

    Args:
        f: As in `step_errors`.
        latents: [batch, n + 1, d].
        wrong: The actions of other windows, [batch, n, action_size].
        margin: m.
    """
    return nn.relu(margin - step_errors(f, latents, wrong).mean())


def compute_latent_dynamics_loss(
    f: Dynamics,
    latents: Array,
    actions: Array,
    mismatched_actions: Array,
    rollout_steps: int = 4,
    rollout_weight: float | Array = 1.0,
    mismatch_weight: float | Array = 1.0,
    margin: float | Array = 0.1,
) -> Array:
    """Returns the scalar mean `step_errors` + w_r·`rollout_loss` + w_m·`mismatch_loss`.

    Args:
        f: As in `step_errors`.
        latents: [batch, n + 1, d].
        actions: [batch, n, action_size].
        mismatched_actions: The actions of other windows, of the same shape.
        rollout_steps: The length of the rollout, at most n.
        rollout_weight: w_r.
        mismatch_weight: w_m.
        margin: The margin of `mismatch_loss`.
    """
    chex.assert_equal_shape([actions, mismatched_actions])
    return (
        step_errors(f, latents, actions).mean()
        + rollout_weight * rollout_loss(f, latents, actions, rollout_steps)
        + mismatch_weight * mismatch_loss(f, latents, mismatched_actions, margin)
    )


class LatentDynamics(nn.Module):
    """A causal transformer over (latent, action) tokens that predicts each latent's change."""

    config: TransformerConfig
    window: int
    output_gain: float

    @nn.compact
    def __call__(self, latents: Array, actions: Array) -> Array:
        (*batch, steps, size), width = latents.shape, self.config.width
        times = self.param("times", nn.initializers.normal(1.0), (self.window, 1, width))
        embed = functools.partial(nn.Dense, width, bias_init=nn.initializers.normal(1.0))
        pairs = jnp.stack([apply_layer_norm(embed()(x)) for x in (latents, actions)], -2)
        tokens = pairs + self.param("kinds", embedding_init, (2, width)) + times[:steps]
        step = np.arange(2 * steps) // 2
        x = Transformer(self.config)(
            tokens.reshape(*batch, 2 * steps, width), step <= step[:, None]
        )
        hidden = nn.gelu(nn.Dense(2 * width)(apply_layer_norm(x[..., ::2, :])))
        return latents + self.output_gain * nn.Dense(size)(hidden)


class LatentDynamicsState(struct.PyTreeNode):
    train_state: TrainState[Network]
    latents: RunningStatistics
    actions: RunningStatistics

    def standardize_inputs(self, latents: Array, actions: Array) -> tuple[Array, Array]:
        return self.latents.standardize_values(latents), self.actions.standardize_values(actions)

    def compute_errors(self, latents: Array, actions: Array) -> Array:
        """Returns `step_errors` of the standardized `latents` and `actions`."""
        return step_errors(self.train_state.model, *self.standardize_inputs(latents, actions))


class LatentDynamicsLearner(Settings):
    """Trains the dynamics model on a frozen encoder's latents."""

    net: TransformerConfig = TransformerConfig()  # The dynamics model's transformer.
    output_gain: Annotated[float, Ge(0), STATIC] = 1.0  # Scales the predicted change of the latent.
    window: Count = 16  # The number of actions in a training window.
    rollout_steps: Count = 4  # Length of the autoregressive rollout in the loss.
    rollout_weight: NonNegative = 1.0  # Weight of the rollout loss.
    mismatch_weight: NonNegative = 1.0  # Weight of the hinge loss on mismatched actions.
    margin: NonNegative = 0.1  # The error that mismatched actions should at least have.
    batch_size: Annotated[Count, Ge(2)] = 256  # Windows per update.
    optimizer: AdamWConfig = ADAMW  # The dynamics model's AdamW.

    def check_consistency(self) -> None:
        if self.rollout_steps > self.window:
            raise InputError(f"rollout_steps={self.rollout_steps} exceeds window={self.window}")

    def init(self, key: Key, latent_size: int, action_size: int) -> LatentDynamicsState:
        module = LatentDynamics(self.net, self.window, self.output_gain)
        f = Network.create(module, key, jnp.zeros((1, latent_size)), jnp.zeros((1, action_size)))
        moments = RunningStatistics.create((latent_size,)), RunningStatistics.create((action_size,))
        return LatentDynamicsState(TrainState.create(f), *moments)

    def update(
        self, state: LatentDynamicsState, latents: Array, actions: Array, key: Key, total_steps: int
    ) -> tuple[LatentDynamicsState, Array]:
        state = state.replace(
            latents=state.latents.update(latents.reshape(-1, latents.shape[-1])),
            actions=state.actions.update(actions.reshape(-1, actions.shape[-1])),
        )
        latents, actions = state.standardize_inputs(latents, actions)
        mismatched_actions = jax.random.permutation(key, actions)
        settings = self.rollout_steps, self.rollout_weight, self.mismatch_weight, self.margin
        train_state, loss = self.optimizer.minimize_loss(
            state.train_state,
            lambda f: compute_latent_dynamics_loss(
                f, latents, actions, mismatched_actions, *settings
            ),
            total_steps,
        )
        return state.replace(train_state=train_state), loss
