"""A diffusion model of future states, conditioned on the current state."""

from typing import Annotated, Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge
from flax import struct

from exjax.diffusion.denoising import (
    VP_SCHEDULE,
    Denoiser,
    NoiseSampler,
    NoiseSchedule,
    convert_velocity_to_noise,
    denoising_error,
)
from exjax.diffusion.sampler import solve
from exjax.networks.layers import FourierFeatures, mish
from exjax.networks.model import EMATrainState, Network
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.score import compute_log_time_features
from exjax.networks.transformer import (
    PlanTransformer,
    TransformerConfig,
    apply_modulation,
    linear,
    zero_linear,
)
from exjax.settings import Count, NonNegative, Positive, Rate, Settings
from exjax.types import Array, Features, Key


def compute_plan_diffusion_loss(
    denoiser: Denoiser,
    x: Array,
    returns: Array,
    t: Array,
    noise: Array,
    return_weight: float | Array = 0.0,
    schedule: NoiseSchedule = VP_SCHEDULE,
) -> Array:
    """Returns the scalar E[exp(w·(v − 1))·‖ε̂(α_t·x + σ_t·ε, t) − ε‖²] / d.

    Args:
        denoiser: ε̂, conditioned on each plan's first state.
        x: Each plan's later states, normalized and flattened, [batch, d].
        returns: v, each plan's return scaled to [-1, 1], [batch].
        t: Diffusion times, [batch].
        noise: ε, [batch, d].
        return_weight: w.
        schedule: α_t and σ_t.
    """
    chex.assert_rank(x, 2)
    chex.assert_equal_shape([x, noise])
    chex.assert_shape([returns, t], (len(x),))
    weights = jnp.exp(return_weight * (returns - 1))
    return jnp.mean(weights * denoising_error(denoiser, x, t, noise, schedule)) / x.shape[1]


class PlanNet(nn.Module):
    """Maps `tokens` [..., horizon, inputs] and a time `t` to [..., horizon, outputs]."""

    config: TransformerConfig
    outputs: int
    log_time: bool

    @nn.compact
    def __call__(self, tokens: Array, t: Array) -> Array:
        width = self.config.width
        if self.log_time:
            time = compute_log_time_features(t)
        else:
            time = FourierFeatures(count=16, scale=16.0)(t[..., None])
            time = linear(width // 2)(mish(linear(width // 2)(time)))
        condition = mish(linear(width)(mish(linear(width)(time))))[..., None, :]
        x = PlanTransformer(self.config)(tokens, condition)
        shift, scale = jnp.split(zero_linear(2 * width)(nn.silu(condition)), 2, axis=-1)
        return zero_linear(self.outputs)(apply_modulation(x, shift, scale))


class TrajectoryDiffusionState(struct.PyTreeNode):
    net: EMATrainState
    offset_rms: Array  # [horizon − 1, obs]: the root mean square of each diffused entry.


class TrajectoryDiffusion(Settings):
    """Plans are [..., horizon, obs] in scaled units, and start with the current state."""

    horizon: Annotated[Count, Ge(2)] = 32  # States per plan, including the current one.
    net: TransformerConfig = TransformerConfig()  # The denoiser's transformer.
    relative: bool = False  # Diffuses offsets from the current state instead of states.
    prediction_type: Literal["noise", "velocity"] = "noise"  # The network's output: ε or v.
    log_time: bool = False  # Embeds log t instead of random Fourier features of t.
    noising: NoiseSampler = NoiseSampler()  # Diffusion times in training.
    #: The denoiser's AdamW.
    optimizer: AdamWConfig = AdamWConfig(learning_rate=2e-4, weight_decay=1e-5)
    ema_rate: Rate = 1e-4  # EMA rate of the weights used for sampling.
    #: Weights the loss of a plan with scaled return v by exp(return_weight·(v − 1)).
    return_weight: NonNegative = 0.0
    sampler_steps: Count = 20  # Denoiser calls per sample.
    sampler_order: Literal[1, 2] = 1  # The order of DPM-Solver++. 1 is DDIM.
    temperature: Positive = 1.0  # Standard deviation of the sampler's initial noise.

    def init(self, key: Key, obs_size: int, features: Features) -> TrajectoryDiffusionState:
        offset_rms = jnp.ones((self.horizon - 1, obs_size))
        tokens = self._make_tokens(offset_rms, features, offset_rms[0], offset_rms)
        module = PlanNet(self.net, obs_size, self.log_time)
        network = Network.create(module, key, tokens, jnp.ones(()))
        return TrajectoryDiffusionState(EMATrainState.create(network), offset_rms)

    def fit_scale(self, state: TrajectoryDiffusionState, plans: Array) -> TrajectoryDiffusionState:
        """Measures each entry's scale in `plans`. Entries of scale 0 stay constant in samples."""
        offsets = plans[:, 1:] - self._get_origin(plans[:, 0])
        return state.replace(offset_rms=jnp.sqrt(jnp.mean(offsets**2, axis=0)))

    def update(
        self,
        state: TrajectoryDiffusionState,
        features: Features,
        plans: Array,
        returns: Array,
        key: Key,
        total_steps: int,
    ) -> tuple[TrajectoryDiffusionState, Array]:
        first_state = plans[:, 0]
        x = (plans[:, 1:] - self._get_origin(first_state)) / jnp.maximum(state.offset_rms, 1e-6)
        x = x.reshape(len(plans), -1)
        (t,), (noise,) = self.noising.independent(key, 1, x.shape)
        train_state, loss = self.optimizer.minimize_loss(
            state.net.train_state,
            lambda net: compute_plan_diffusion_loss(
                self._make_denoiser(net, state.offset_rms, features, first_state),
                x,
                returns,
                t,
                noise,
                self.return_weight,
            ),
            total_steps,
        )
        return state.replace(net=state.net.update_ema(train_state, self.ema_rate)), loss

    def sample_plans(
        self,
        state: TrajectoryDiffusionState,
        features: Features,
        first_state: Array,
        key: Key,
        count: int,
    ) -> Array:
        """Returns `count` plans sampled from `first_state` [obs]: [count, horizon, obs]."""
        noise = self.temperature * jax.random.normal(key, (count, state.offset_rms.size))
        denoiser = self._make_denoiser(state.net.average, state.offset_rms, features, first_state)
        x = solve(denoiser, noise, self.sampler_steps, order=self.sampler_order)
        offsets = state.offset_rms * x.reshape(-1, *state.offset_rms.shape)
        return _concatenate_first_state(first_state, self._get_origin(first_state) + offsets)

    def _make_denoiser(
        self, net: Network, offset_rms: Array, features: Features, first_state: Array
    ) -> Denoiser:
        def predict_noise(x_t: Array, t: Array) -> Array:
            x = x_t.reshape(-1, *offset_rms.shape)
            tokens = self._make_tokens(offset_rms, features, first_state, x)
            output = net(tokens, t)[:, 1:].reshape(x_t.shape)
            return (
                output
                if self.prediction_type == "noise"
                else convert_velocity_to_noise(output, x_t, t)
            )

        return predict_noise

    def _make_tokens(
        self, offset_rms: Array, features: Features, first_state: Array, x: Array
    ) -> Array:
        """Returns each state's features, and if `relative`, also `x` and the first state's."""
        later_states = self._get_origin(first_state) + offset_rms * x
        states = features(_concatenate_first_state(first_state, later_states))
        if not self.relative:
            return states
        first_features = jnp.broadcast_to(features(first_state)[..., None, :], states.shape)
        padded_x = _concatenate_first_state(jnp.zeros_like(first_state), x)
        return jnp.concatenate([padded_x, states, first_features], -1)

    def _get_origin(self, first_state: Array) -> Array | float:
        return first_state[..., None, :] if self.relative else 0.0


def _concatenate_first_state(first_state: Array, later_states: Array) -> Array:
    """Returns `first_state` [..., d] followed by `later_states` [..., n, d]: [..., n + 1, d]."""
    row = jnp.broadcast_to(first_state[..., None, :], later_states[..., :1, :].shape)
    return jnp.concatenate([row, later_states], axis=-2)
