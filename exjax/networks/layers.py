"""Small layers, in the forms that XLA runs fastest."""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from exjax.types import Array, Key
from exjax.utils.backend import is_cpu_backend

Activation = Literal["relu", "tanh", "mish"]

# A least-squares fit of sin(2πx)/x on [-1/2, 1/2], as a polynomial in x², highest power first.
_SINE_SERIES = (-12.2687614, 41.2036821, -76.579674, 81.5961374, -41.3414193, 6.28318279)


def mish(x: Array) -> Array:
    """Returns x·tanh(softplus(x)), with one exponential in place of three transcendentals."""
    e = jnp.exp(jnp.minimum(x, 20.0))
    n = e * (e + 2)
    return x * n / (n + 2)


ACTIVATIONS: dict[str, Any] = {"relu": nn.relu, "tanh": jnp.tanh, "mish": mish}


def approximate_sin_2pi(turns: Array) -> Array:
    """Returns sin(2π·`turns`) to 1e-6 by a polynomial. On a CPU, `jnp.sin` is not vectorized."""
    x = turns - jnp.round(turns)
    total: Array | float = _SINE_SERIES[0]
    for term in _SINE_SERIES[1:]:
        total = total * (x * x) + term
    return x * total


def compute_fourier_features(x: Array, frequencies: Array) -> Array:
    """Returns [sin(2π·x·F), cos(2π·x·F)] for frequencies F of shape [inputs, count]."""
    count = frequencies.shape[1]
    quarter_turn = jnp.repeat(jnp.array([0.0, 0.25]), count)
    return approximate_sin_2pi(x @ jnp.tile(frequencies, 2) + quarter_turn)


class FourierFeatures(nn.Module):
    """Fourier features of frequencies ~ N(0, scale²), drawn once and never trained."""

    count: int
    scale: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.count)
        frequencies = self.param("frequencies", nn.initializers.normal(self.scale), shape)
        return compute_fourier_features(x, jax.lax.stop_gradient(frequencies))


def apply_dropout(x: Array, rate: float, key: Key) -> Array:
    """Applies dropout with 16 random bits per unit, which cost half as much as the usual 32."""
    bits = jax.random.bits(key, (*x.shape[:-1], -(-x.shape[-1] // 2)), jnp.uint32)
    halves = jnp.concatenate([bits >> 16, bits & 0xFFFF], axis=-1)[..., : x.shape[-1]]
    return jnp.where(halves >= round(rate * 2**16), x / (1 - rate), 0.0)


def compute_safe_norm(x: Array) -> Array:
    """Returns the L2 norm over the last axis. Its gradient at the origin is 0, not NaN."""
    return jnp.sqrt(jnp.maximum(jnp.sum(x**2, -1), 1e-24))


def normalize_l2(x: Array) -> Array:
    return x / compute_safe_norm(x)[..., None]


def apply_layer_norm(x: Array) -> Array:
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=is_cpu_backend())(x)


def make_fan_in_initializer(fan_in: int) -> nn.initializers.Initializer:
    """Returns an initializer that is uniform on ±1/√fan_in, which is PyTorch's default."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


def init_orthogonal(key: Key, shape: Any, dtype: Any = jnp.float32, gain: float = 1.0) -> Array:
    """Returns an orthogonal matrix. It is serial under `vmap`: batched QRs can deadlock a CPU."""
    return sequential_vmap(lambda key: nn.initializers.orthogonal(gain)(key, shape, dtype))(key)


def apply_dense(x: Array, size: int, gain: float = 1.0, name: str | None = None) -> Array:
    """A linear layer with orthogonal weights and zero biases."""
    return nn.Dense(size, kernel_init=functools.partial(init_orthogonal, gain=gain), name=name)(x)


class MLP(nn.Module):
    """Linear layers of `sizes` on the concatenated inputs, with activations between them."""

    sizes: tuple[int, ...]
    use_layer_norm: bool = False  # Whether LayerNorm comes before each activation.
    activation: Activation = "relu"
    output_gain: float = 1.0  # Scales the last layer's initial weights.

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        x = jnp.concatenate(inputs, -1)
        for size in self.sizes[:-1]:
            x = apply_dense(x, size)
            x = ACTIVATIONS[self.activation](apply_layer_norm(x) if self.use_layer_norm else x)
        return apply_dense(x, self.sizes[-1], self.output_gain)


class Trunk(nn.Module):
    """A linear layer, LayerNorm and tanh on the concatenated inputs, as in URLB."""

    width: int

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        return jnp.tanh(apply_layer_norm(apply_dense(jnp.concatenate(inputs, -1), self.width)))
