"""Transformer blocks, for plans and for windows of latent states."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from exjax.errors import InputError
from exjax.networks.layers import apply_layer_norm
from exjax.settings import Count, Settings
from exjax.types import Array

linear = functools.partial(nn.Dense, kernel_init=nn.initializers.xavier_uniform())
zero_linear = functools.partial(nn.Dense, kernel_init=nn.initializers.zeros)


class TransformerConfig(Settings):
    width: Count = 256  # The dimension of a token.
    depth: Count = 2  # The number of blocks.
    heads: Count = 4  # The number of attention heads.
    expansion: Count = 4  # Hidden width of a block's MLP, as a multiple of `width`.

    def check_consistency(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise InputError(
                f"width={self.width} must be a multiple of 2 and of heads={self.heads}"
            )


def compute_position_encoding(count: int, width: int) -> np.ndarray:
    """Returns [sin hω, cos hω] for positions h, with ω from 1 down to 1/10,000."""
    angles = np.outer(np.arange(count), np.geomspace(1, 1e-4, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)


def standardize_features(x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-6)


def apply_modulation(x: Array, shift: Array | float, scale: Array | float) -> Array:
    return standardize_features(x) * (1 + scale) + shift


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array, mask: np.ndarray | None = None) -> Array:
        """Returns self-attention of `x` [..., token, width]. `mask` is [query, key]."""
        projections = linear(3 * x.shape[-1])(x).reshape(*x.shape[:-1], 3, self.heads, -1)
        query, key, value = (projections[..., part, :, :].swapaxes(-2, -3) for part in range(3))
        logits = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
        attended = nn.softmax(logits, where=mask) @ value
        return linear(x.shape[-1])(attended.swapaxes(-2, -3).reshape(x.shape))


class FeedForward(nn.Module):
    expansion: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return linear(x.shape[-1])(nn.gelu(linear(self.expansion * x.shape[-1])(x)))


class Transformer(nn.Module):
    """Pre-LayerNorm transformer blocks."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Array, mask: np.ndarray | None = None) -> Array:
        for _ in range(self.config.depth):
            x += Attention(self.config.heads)(apply_layer_norm(x), mask)
            x += FeedForward(self.config.expansion)(apply_layer_norm(x))
        return x


class PlanTransformer(nn.Module):
    """Diffusion Veteran's blocks, which normalize the residual stream itself.

    A `condition` of shape [..., 1, width] shifts, scales and gates each sublayer, as in DiT.
    """

    config: TransformerConfig

    @nn.compact
    def __call__(self, tokens: Array, condition: Array | None = None) -> Array:
        width = self.config.width
        x = linear(width)(tokens) + compute_position_encoding(tokens.shape[-2], width)

        def compute_modulation() -> list[Array] | list[float]:
            if condition is None:
                return [0.0, 0.0, 1.0]
            return jnp.split(zero_linear(3 * width)(nn.silu(condition)), 3, axis=-1)

        for _ in range(self.config.depth):
            shift, scale, gate = compute_modulation()
            x = apply_modulation(x, shift, scale)
            x += gate * Attention(self.config.heads)(x)
            shift, scale, gate = compute_modulation()
            x += gate * FeedForward(self.config.expansion)(apply_modulation(x, shift, scale))
        return x
