"""ExDM (Ying et al., 2025): the reward is a diffusion model's error in denoising the state."""

from functools import partial
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from flax import struct

from exjax.diffusion.denoising import (
    VP_SCHEDULE,
    Denoiser,
    NoiseSampler,
    NoiseSchedule,
    compute_diffusion_bc_loss,
    denoising_error,
    make_antithetic_pairs,
)
from exjax.errors import InputError
from exjax.networks.layers import normalize_l2
from exjax.networks.model import Network, TrainState, compute_polyak_average
from exjax.networks.score import ScoreNet, ScoreNetConfig, create_diffusion_policy
from exjax.rewards.base import Scaling, SingleStateReward
from exjax.settings import Count, Positive, Rate
from exjax.types import Array, Batch, Key, Metrics, Spec
from exjax.utils.backend import get_microbatch_size

MAX_EXPONENT = 3.0


def score_reward(
    denoiser: Denoiser, states: Array, t: Array, noise: Array, schedule: NoiseSchedule = VP_SCHEDULE
) -> Array:
    """Returns the mean over draws of ‖ε̂(α_t·s + σ_t·ε, t) − ε‖², [batch] (Eq. 8).

    Args:
        denoiser: ε̂, from s_t and t to the predicted noise.
        states: s, [batch, d].
        t: Diffusion times, [draws, batch or 1].
        noise: ε, [draws, batch or 1, d].
        schedule: α_t and σ_t.
    """
    chex.assert_shape(t, (len(noise), {1, len(states)}))
    chex.assert_shape(noise, (None, {1, len(states)}, states.shape[-1]))
    errors = jax.lax.map(
        lambda draw: denoising_error(denoiser, states, draw[0], draw[1], schedule),
        (t, noise),
        batch_size=get_microbatch_size(len(t), len(states)),
    )
    return errors.mean(0)


def apply_exponential_transform(error: Array, exponent_scale: float | Array) -> Array:
    """Returns exp(min(k·(e − mean e), `MAX_EXPONENT`)), [batch].

    The error tracks −log p(s), so the result tracks a power of 1/p(s).

    Args:
        error: e, the output of `score_reward`, [batch].
        exponent_scale: k.
    """
    chex.assert_rank(error, 1)
    return jnp.exp(jnp.minimum(exponent_scale * (error - error.mean()), MAX_EXPONENT))


class ExDMState(struct.PyTreeNode):
    state_denoiser: TrainState[Network]
    average: Network  # The moving average of the state denoiser, which computes the reward.
    action_denoiser: TrainState[Network] | None


class ExDM(SingleStateReward):
    #: Normalization by running statistics: none, divide by the standard deviation, or also center.
    scaling: Scaling = "divide"
    learning_rate: Positive = 1e-4  # Adam's learning rate for both denoisers.
    state_net: ScoreNetConfig = ScoreNetConfig()  # The denoiser of states.
    #: Diffusion times, for the reward and the state denoiser's loss.
    noising: NoiseSampler = NoiseSampler()
    draws: Count = 20  # Monte Carlo samples of (t, ε) per reward.
    #: Samples antithetic ±ε pairs, with stratified times for the reward.
    antithetic_sampling: bool = False
    ema_rate: Rate = 1.0  # EMA rate of the denoiser that computes the reward. 1: no averaging.
    #: The transform from the denoising error to the reward.
    reward_transform: Literal["linear", "exponential", "log"] = "linear"
    exponent_scale: Positive = 2.0  # Scale of the exponent in the exponential transform.
    #: Trains a diffusion policy for fine-tuning. Exploration is unaffected.
    action_score: bool = True
    action_net: ScoreNetConfig = ScoreNetConfig()  # The denoiser of that policy.

    def check_consistency(self) -> None:
        if self.antithetic_sampling and self.draws % 2:
            raise InputError(f"draws={self.draws} must be even for antithetic pairs")

    def init(self, key: Key, spec: Spec) -> ExDMState:
        state_key, action_key = jax.random.split(key)
        obs, t = jnp.zeros(spec.obs_size), jnp.ones(())
        state_denoiser = Network.create(ScoreNet(self.state_net), state_key, obs, t)
        action_denoiser = None
        if self.action_score:
            policy = create_diffusion_policy(
                self.action_net, action_key, spec.obs_size, spec.action_size
            )
            action_denoiser = TrainState.create(policy)
        return ExDMState(TrainState.create(state_denoiser), state_denoiser, action_denoiser)

    @property
    def has_diffusion_policy(self) -> bool:
        return self.action_score

    def get_diffusion_policy(self, state: ExDMState) -> Network:
        assert state.action_denoiser is not None
        return state.action_denoiser.model

    def reward(self, state: ExDMState, batch: Batch, key: Key) -> Array:
        states = self.get_states(batch)
        if self.antithetic_sampling:
            t, noise = make_antithetic_pairs(
                *self.noising.sample_stratified(key, self.draws // 2, states.shape)
            )
        else:
            t, noise = self.noising.independent(key, self.draws, states.shape)
        if "entry_weights" in batch.extras:
            weights = batch.extras["entry_weights"]
            noise = weights * noise
            if self.antithetic_sampling:  # Restores the fixed norm of `sample_stratified`.
                noise = jnp.linalg.norm(weights) * normalize_l2(noise)
        error = score_reward(state.average, states, t, noise)
        if self.reward_transform == "exponential":
            return apply_exponential_transform(error, self.exponent_scale)
        return jnp.log(error) if self.reward_transform == "log" else error

    def update(self, state: ExDMState, batch: Batch, key: Key) -> tuple[ExDMState, Metrics]:
        state_key, action_key = jax.random.split(key)
        noise_key, dropout_key = jax.random.split(state_key)
        states = self.get_states(batch)
        t, noise = self.noising.independent(noise_key, 1, states.shape)
        if "entry_weights" in batch.extras:
            noise = batch.extras["entry_weights"] * noise
        if self.antithetic_sampling:
            t, noise = make_antithetic_pairs(t, noise)

        metrics, action_denoiser = {}, state.action_denoiser
        state_denoiser, metrics["state_score_loss"] = state.state_denoiser.minimize_loss(
            lambda net: denoising_error(partial(net, key=dropout_key), states, t, noise).mean(),
            self.learning_rate,
        )
        if action_denoiser is not None:
            action_denoiser, metrics["action_score_loss"] = action_denoiser.minimize_loss(
                lambda net: compute_diffusion_bc_loss(net, batch.obs, batch.action, action_key),
                self.learning_rate,
            )
        average = compute_polyak_average(state.average, state_denoiser.model, self.ema_rate)
        # Otherwise XLA's GPU back end recomputes these weights for the reward, and copies them.
        state_denoiser, average = jax.lax.optimization_barrier((state_denoiser, average))
        return ExDMState(state_denoiser, average, action_denoiser), metrics
