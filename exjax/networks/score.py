"""The residual MLP that denoises states or actions."""

from typing import Annotated, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge, Gt, Lt

from exjax.diffusion.denoising import compute_sigma, convert_velocity_to_noise
from exjax.networks.layers import (
    ACTIVATIONS,
    FourierFeatures,
    apply_dropout,
    apply_layer_norm,
    compute_fourier_features,
    make_fan_in_initializer,
    mish,
)
from exjax.networks.model import Network
from exjax.settings import STATIC, Count, NonNegativeInt, Settings
from exjax.types import Array, Key

LOG_TIME_FREQUENCIES = (0.08, 0.16, 0.32, 0.64)


class ScoreNetConfig(Settings):
    width: Count = 256  # Width of the residual stream.
    blocks: NonNegativeInt = 3  # The number of residual blocks.
    hidden: NonNegativeInt = 1024  # Hidden width of a block. 0: one layer, with no LayerNorm.
    time_width: NonNegativeInt = 128  # Width of the time MLP. 0: fixed features of log t.
    frequencies: NonNegativeInt = 0  # The number of Fourier frequencies for x_t.
    #: Their standard deviation, in cycles per unit.
    frequency_scale: Annotated[float, Gt(0), STATIC] = 1.0
    activation: Literal["mish", "relu"] = "mish"  # The activation function.
    dropout: Annotated[float, Ge(0), Lt(1), STATIC] = 0.1  # The dropout rate in training.
    #: The network's output. With "velocity", ε̂ = σ_t·x_t + α_t·output, which is exact as t nears
    #: 1, where a sampler with few steps amplifies errors most.
    prediction_type: Literal["score", "noise", "velocity"] = "score"


class ScoreNet(nn.Module):
    """ε̂(x_t, t), with an optional `condition`. A `key` enables dropout."""

    config: ScoreNetConfig

    #: The arguments that callers pass by name, which a replacement module must accept.
    keyword_arguments: ClassVar[tuple[str, ...]] = ("condition", "key")

    @nn.compact
    def __call__(
        self, x_t: Array, t: Array, condition: Array | None = None, key: Key | None = None
    ) -> Array:
        config = self.config
        activation = ACTIVATIONS[config.activation]
        inputs = [x_t]
        if condition is not None:
            inputs.append(jnp.broadcast_to(condition, (*x_t.shape[:-1], condition.shape[-1])))
        if config.frequencies:
            inputs.append(FourierFeatures(config.frequencies, config.frequency_scale)(x_t))
        data, time = jnp.concatenate(inputs, -1), self._embed_time(t)

        # One layer on [data, time], in two parts so that rows can share a time's product.
        init = make_fan_in_initializer(data.shape[-1] + time.shape[-1])
        h = nn.Dense(config.width, kernel_init=init, bias_init=init, name="data")(data)
        h += nn.Dense(config.width, kernel_init=init, use_bias=False, name="time")(time)

        for block in range(config.blocks):
            f = h
            if config.dropout and key is not None:
                f = apply_dropout(f, config.dropout, jax.random.fold_in(key, block))
            if config.hidden:
                f = _apply_linear(apply_layer_norm(f), config.hidden)
            h += _apply_linear(activation(f), config.width)

        # XLA's CPU back end would fuse this thin product with the sums that follow, at great cost.
        output = jax.lax.optimization_barrier(_apply_linear(activation(h), x_t.shape[-1]))
        if config.prediction_type == "velocity":
            return convert_velocity_to_noise(output, x_t, t)
        return (
            output if config.prediction_type == "noise" else -compute_sigma(t)[..., None] * output
        )

    def _embed_time(self, t: Array) -> Array:
        if not (width := self.config.time_width):
            return compute_log_time_features(t)
        features = FourierFeatures(count=32, scale=30.0, name="time_features")(t[..., None])
        return _apply_linear(mish(_apply_linear(features, width)), width)


def create_diffusion_policy(
    config: ScoreNetConfig, key: Key, obs_size: int, action_size: int
) -> Network:
    """Returns an initialized denoiser of actions, conditioned on an observation."""
    example = jnp.zeros(action_size), jnp.ones(()), jnp.zeros(obs_size)
    return Network.create(ScoreNet(config), key, *example)


def compute_log_time_features(t: Array) -> Array:
    return compute_fourier_features(jnp.log(t)[..., None], jnp.array([LOG_TIME_FREQUENCIES]))


def _apply_linear(x: Array, size: int) -> Array:
    init = make_fan_in_initializer(x.shape[-1])
    return nn.Dense(size, kernel_init=init, bias_init=init)(x)
