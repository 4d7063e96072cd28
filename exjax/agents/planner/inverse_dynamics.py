"""Inverse dynamics: a diffusion policy for the action that leads from one state towards another."""

from typing import Literal

import chex
import jax.numpy as jnp
from flax import struct

from exjax.diffusion.denoising import compute_diffusion_bc_loss, condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.networks.model import EMATrainState
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.score import ScoreNetConfig, create_diffusion_policy
from exjax.settings import Count, Positive, Rate, Settings
from exjax.types import Array, Batch, Features, Key

Conditioning = Literal["concatenated", "relative_xy", "delta"]


def make_inverse_dynamics_condition(
    features: Features, obs: Array, target: Array, delta_rms: Array, conditioning: Conditioning
) -> Array:
    """Returns the condition c of the action's diffusion model, [..., condition_size].

    The inverse dynamics loss is `compute_diffusion_bc_loss` with c as the observation.

    Args:
        features: f, from states [..., d] to network inputs.
        obs: s, [..., d].
        target: s', [..., d].
        delta_rms: The root mean square of s' − s, [d].
        conditioning: "concatenated" is [f(s), f(s')]. "relative_xy" first subtracts the (x, y)
            of s from both. "delta" is [f(s), (s' − s)/`delta_rms`].
    """
    chex.assert_equal_shape([obs, target])
    chex.assert_shape(delta_rms, obs.shape[-1:])
    if conditioning == "delta":
        return jnp.concatenate([features(obs), (target - obs) / delta_rms], -1)
    if conditioning == "relative_xy":
        position = obs * (jnp.arange(obs.shape[-1]) < 2)
        obs, target = obs - position, target - position
    return jnp.concatenate([features(obs), features(target)], -1)


class InverseDynamicsState(struct.PyTreeNode):
    net: EMATrainState
    delta_rms: Array  # [obs]: the root mean square of target − state.
    action_size: int = struct.field(pytree_node=False)


class InverseDynamics(Settings):
    #: The denoiser of actions.
    net: ScoreNetConfig = ScoreNetConfig(
        blocks=2, hidden=0, time_width=64, dropout=0.0, prediction_type="noise"
    )
    #: The input: both states, both relative to the first's (x, y), or the first and the delta.
    conditioning: Conditioning = "concatenated"
    batch_size: Count = 128  # Transitions per update, also for the scorer.
    optimizer: AdamWConfig = AdamWConfig(weight_decay=0.01)  # The denoiser's AdamW.
    ema_rate: Rate = 0.005  # EMA rate of the weights used for sampling.
    sampler_steps: Count = 10  # Denoiser calls per sample.
    sampler_order: Literal[1, 2] = 1  # The order of DPM-Solver++. 1 is DDIM.
    temperature: Positive = 0.5  # Standard deviation of the sampler's initial noise.

    def init(
        self, key: Key, obs_size: int, action_size: int, features: Features
    ) -> InverseDynamicsState:
        ones = jnp.ones(obs_size)
        size = len(make_inverse_dynamics_condition(features, ones, ones, ones, self.conditioning))
        net = create_diffusion_policy(self.net, key, size, action_size)
        return InverseDynamicsState(EMATrainState.create(net), ones, action_size)

    def fit_scale(
        self, state: InverseDynamicsState, obs: Array, target: Array
    ) -> InverseDynamicsState:
        """Returns `state` with the scale of `target` − `obs`, both [n, obs], measured."""
        return state.replace(delta_rms=jnp.sqrt(jnp.mean((target - obs) ** 2, 0)) + 1e-6)

    def update(
        self,
        state: InverseDynamicsState,
        features: Features,
        batch: Batch,
        key: Key,
        total_steps: int,
    ) -> tuple[InverseDynamicsState, Array]:
        condition = make_inverse_dynamics_condition(
            features, batch.obs, batch.next_obs, state.delta_rms, self.conditioning
        )
        train_state, loss = self.optimizer.minimize_loss(
            state.net.train_state,
            lambda net: compute_diffusion_bc_loss(net, condition, batch.action, key),
            total_steps,
        )
        return state.replace(net=state.net.update_ema(train_state, self.ema_rate)), loss

    def act(
        self, state: InverseDynamicsState, features: Features, obs: Array, target: Array, key: Key
    ) -> Array:
        """Returns a sampled action that leads from `obs` towards `target`, both [..., obs]."""
        condition = make_inverse_dynamics_condition(
            features, obs, target, state.delta_rms, self.conditioning
        )
        denoiser = condition_denoiser(state.net.average, condition)
        shape = (*obs.shape[:-1], state.action_size)
        sampler = self.sampler_steps, self.sampler_order, self.temperature
        return sample_actions(denoiser, key, shape, *sampler)
