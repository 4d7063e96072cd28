"""The forward process, and the denoising error: a diffusion model's loss and ExDM's reward.

The default schedule is variance-preserving, with β(t) rising linearly from 0.1 to 20 on [0, 1].
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.errors import InputError
from exjax.settings import Rate, Settings
from exjax.types import Array, Key

#: (x_t, t) -> the predicted noise.
Denoiser = Callable[[Array, Array], Array]


BETA_0, BETA_1 = 0.1, 20.0


class NoiseSchedule(NamedTuple):
    """The forward process x_t = α(t)·x + σ(t)·ε. Both functions act elementwise on t in [0, 1]."""

    alpha: Callable[[Array], Array]
    sigma: Callable[[Array], Array]


def compute_log_alpha(t: Array) -> Array:
    """Returns log α_t = −½·∫₀ᵗ β(s) ds, of the shape of `t`."""
    return -(BETA_1 - BETA_0) * t**2 / 4 - BETA_0 * t / 2


def compute_alpha(t: Array) -> Array:
    """Returns α_t, the scale of the data at time `t`, of the same shape."""
    return jnp.exp(compute_log_alpha(t))


def compute_sigma(t: Array) -> Array:
    """Returns σ_t = √(1 − α_t²), elementwise, without catastrophic cancellation near t = 0."""
    return jnp.sqrt(-jnp.expm1(2 * compute_log_alpha(t)))


VP_SCHEDULE = NoiseSchedule(compute_alpha, compute_sigma)


def add_noise(x: Array, t: Array, noise: Array, schedule: NoiseSchedule = VP_SCHEDULE) -> Array:
    """Returns x_t = α_t·x + σ_t·ε, for `x` and `noise` [..., d] and `t` [...], which broadcast."""
    chex.assert_equal_shape_suffix([x, noise], 1)
    return schedule.alpha(t)[..., None] * x + schedule.sigma(t)[..., None] * noise


def convert_velocity_to_noise(velocity: Array, x_t: Array, t: Array) -> Array:
    """Returns ε = σ_t·x_t + α_t·v, for `velocity` and `x_t` [..., d] and `t` [...]."""
    return compute_sigma(t)[..., None] * x_t + compute_alpha(t)[..., None] * velocity


def denoising_error(
    denoiser: Denoiser, x: Array, t: Array, noise: Array, schedule: NoiseSchedule = VP_SCHEDULE
) -> Array:
    """Returns ‖ε̂(α_t·x + σ_t·ε, t) − ε‖², of shape [...]. Leading axes broadcast.

    Args:
        denoiser: ε̂, from x_t [..., d] and t [...] to the predicted noise [..., d].
        x: Clean data, [..., d].
        t: Diffusion times in (0, 1], [...].
        noise: ε, [..., d].
        schedule: α_t and σ_t.
    """
    chex.assert_rank(t, noise.ndim - 1)
    x_t = add_noise(x, t, noise, schedule)
    predicted_noise = denoiser(x_t, t)
    chex.assert_equal_shape([predicted_noise, x_t])
    return jnp.sum((predicted_noise - noise) ** 2, axis=-1)


class NoiseSampler(Settings):
    """The distribution of diffusion times t and noise vectors ε."""

    t_min: Rate = 0.001  # The smallest diffusion time.
    t_max: Rate = 1.0  # The largest diffusion time.
    spacing: Literal["uniform", "log"] = "uniform"  # Whether t or log t is uniform.

    def check_consistency(self) -> None:
        if self.t_min > self.t_max:
            raise InputError(f"t_min={self.t_min} is above t_max={self.t_max}")

    def compute_time(self, quantile: Array) -> Array:
        """Returns the inverse CDF of t at `quantile`, in [0, 1]."""
        if self.spacing == "log":
            return self.t_min * (self.t_max / self.t_min) ** quantile
        return self.t_min + (self.t_max - self.t_min) * quantile

    def independent(self, key: Key, draws: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Returns i.i.d. t [draws, shape[0]] and standard normal ε [draws, *shape]."""
        time_key, noise_key = jax.random.split(key)
        t = self.compute_time(jax.random.uniform(time_key, (draws, shape[0])))
        return t, jax.random.normal(noise_key, (draws, *shape))

    def sample_stratified(
        self, key: Key, draws: int, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Returns stratified t [draws, 1], shared by all rows, and ε [draws, *shape] of norm √d.

        Both reduce the variance of the differences between the rows' errors.
        """
        time_key, noise_key = jax.random.split(key)
        t = self.compute_time((jnp.arange(draws)[:, None] + jax.random.uniform(time_key)) / draws)
        noise = jax.random.normal(noise_key, (draws, *shape))
        norm = jnp.sqrt(jnp.maximum(jnp.sum(noise**2, -1), 1e-24))[..., None]
        return t, shape[-1] ** 0.5 * (noise / norm)


def make_antithetic_pairs(t: Array, noise: Array) -> tuple[Array, Array]:
    """Returns (t, ε) followed by (t, −ε) along axis 0, which cancels error terms odd in ε.

    `t` and `noise` are [draws, ...], and the results are [2·draws, ...].
    """
    # With `concatenate`, XLA's CPU back end would fuse in the sampling and not vectorize it.
    signed_noise = jnp.array([1.0, -1.0]).reshape(2, *[1] * noise.ndim) * noise
    return jnp.concatenate([t, t]), signed_noise.reshape(-1, *noise.shape[1:])


def condition_denoiser(
    policy: Callable[..., Array], obs: Array, dropout_key: Key | None = None
) -> Denoiser:
    """Returns the denoiser of `policy` conditioned on `obs`. `dropout_key` enables dropout."""
    return functools.partial(policy, condition=obs, key=dropout_key)


def compute_diffusion_bc_loss(
    policy: Callable[..., Array], obs: Array, actions: Array, key: Key
) -> Array:
    """Returns the scalar E ‖ε̂(α_t·a + σ_t·ε, t | s) − ε‖², with one uniform t per row.

    Args:
        policy: ε̂, called as `policy(a_t, t, condition=obs, key=dropout_key)`.
        obs: The condition s, [batch, ...].
        actions: a, [batch, action_size].
        key: For t, ε and dropout.
    """
    chex.assert_rank(actions, 2)
    chex.assert_equal_shape_prefix([obs, actions], 1)
    noise_key, dropout_key = jax.random.split(key)
    (t,), (noise,) = NoiseSampler().independent(noise_key, 1, actions.shape)
    return denoising_error(condition_denoiser(policy, obs, dropout_key), actions, t, noise).mean()
