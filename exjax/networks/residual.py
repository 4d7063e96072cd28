"""Residual networks with LayerNorm before each block, as in SimBa (Lee et al., 2025)."""

import math

import flax.linen as nn
import jax.numpy as jnp

from exjax.networks.layers import apply_dense, apply_layer_norm
from exjax.types import Array


class ResidualCritic(nn.Module):
    """Independent Q heads, [heads, ...]. `obs` broadcasts against the leading axes of `action`."""

    width: int
    heads: int
    blocks: int

    @nn.compact
    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        size = self.heads * self.width
        # With separate layers, the action's gradient does not compute the observation's.
        hidden = apply_dense(obs, size, name="trunk") + apply_dense(
            action, size, name="trunk_action"
        )
        return jnp.stack([self._compute_value(x) for x in jnp.split(hidden, self.heads, axis=-1)])

    @nn.nowrap
    def _compute_value(self, x: Array) -> Array:
        for _ in range(self.blocks):
            hidden = nn.relu(apply_dense(apply_layer_norm(x), self.width, gain=math.sqrt(2)))
            x += apply_dense(hidden, self.width)
        return apply_dense(apply_layer_norm(x), 1)[..., 0]
