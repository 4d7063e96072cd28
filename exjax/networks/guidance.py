"""The network that guides a diffusion policy."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from exjax.diffusion.denoising import compute_alpha
from exjax.networks.layers import FourierFeatures, apply_dense
from exjax.networks.score import compute_log_time_features
from exjax.settings import Count, NonNegativeInt, Settings
from exjax.types import Array


class GuidanceNetConfig(Settings):
    width: Count = 256  # Hidden width.
    layers: Count = 4  # The number of hidden layers.
    time_width: NonNegativeInt = 32  # Width of the time embedding. 0: fixed features of log t.
    #: Uses α_t·a_t as input, so that the gradient decays with t as the true energy's does.
    scale_action_by_alpha: bool = False


class GuidanceNet(nn.Module):
    """f(a_t, t, s). The leading axes of t and s broadcast against those of a_t."""

    config: GuidanceNetConfig

    #: The arguments that callers pass by name, which a replacement module must accept.
    keyword_arguments: ClassVar[tuple[str, ...]] = ("obs",)

    @nn.compact
    def __call__(self, action: Array, t: Array, obs: Array) -> Array:
        width, time = self.config.width, compute_log_time_features(t)
        if self.config.time_width:
            time = apply_dense(
                FourierFeatures(count=16, scale=30.0)(t[..., None]), self.config.time_width
            )
        if self.config.scale_action_by_alpha:
            action = compute_alpha(t)[..., None] * action
        # One layer on [a_t, time, s], in parts, so that a state's actions share its products.
        h = apply_dense(action, width) + apply_dense(time, width) + apply_dense(obs, width)
        for _ in range(self.config.layers - 1):
            h = apply_dense(nn.silu(h), width)
        # Zero weights, so that an untrained network leaves the prior unchanged.
        weights = self.param("output", nn.initializers.zeros, (width,))
        return jnp.sum(nn.silu(h) * weights, -1)
