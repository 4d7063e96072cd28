"""DPM-Solver++ of order 2 (Lu et al., 2022), on times evenly spaced from 1 down to `T_END`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.diffusion.denoising import VP_SCHEDULE, Denoiser, NoiseSchedule
from exjax.types import Array, Key

T_END = 0.001


def _compute_half_log_snr(t: Array, schedule: NoiseSchedule) -> Array:
    """Returns λ_t = log(α_t/σ_t)."""
    return jnp.log(schedule.alpha(t)) - jnp.log(schedule.sigma(t))


def _apply_first_order_step(
    x: Array, x_0: Array, start: Array, end: Array, schedule: NoiseSchedule
) -> Array:
    """Returns `x` integrated from time `start` to `end`, with the clean estimate `x_0` constant."""
    alpha, sigma = schedule
    h = _compute_half_log_snr(end, schedule) - _compute_half_log_snr(start, schedule)
    return sigma(end) / sigma(start) * x - alpha(end) * jnp.expm1(-h) * x_0


def solve(
    denoiser: Denoiser,
    noise: Array,
    steps: int,
    bound: float = np.inf,
    order: int = 2,
    schedule: NoiseSchedule = VP_SCHEDULE,
) -> Array:
    """Integrates the probability-flow ODE from `noise`, and returns a sample of the same shape.

    Few steps underestimate the variance: a standard deviation of 0.2 becomes 0.135 with 15.

    Args:
        denoiser: ε̂, from x_t and a scalar t to the predicted noise.
        noise: The standard normal x_1, [..., d].
        steps: The number of calls to `denoiser`.
        bound: Each estimate of x_0, and the sample, are clipped to ±`bound`.
        order: 1 (DDIM) or 2.
        schedule: α_t and σ_t, both positive for t in [`T_END`, 1].
    """
    alpha, sigma = schedule
    times = jnp.linspace(1.0, T_END, steps + 1)
    paired_steps = (steps - 1) // 2 * 2 if order == 2 else 0  # The last step is first-order.

    # One denoiser call per iteration, so that the network is compiled once. The second step of a
    # pair restarts from the first step's x, corrected by the difference of their estimates.
    def advance_solver(carry: Any, i: Array) -> tuple[Any, None]:
        x, previous_x, previous_x_0 = carry
        previous_t, t, next_t = times[jnp.maximum(i - 1, 0)], times[i], times[i + 1]
        x_0 = jnp.clip((x - sigma(t) * denoiser(x, t)) / alpha(t), -bound, bound)

        is_second = (i % 2 == 1) & (i < paired_steps)
        h_first, h_pair = (
            _compute_half_log_snr(time, schedule) - _compute_half_log_snr(previous_t, schedule)
            for time in (t, next_t)
        )
        correction = (x_0 - previous_x_0) * h_pair / jnp.where(is_second, 2 * h_first, 1.0)
        corrected_x_0 = previous_x_0 + correction
        next_x = jnp.where(
            is_second,
            _apply_first_order_step(previous_x, corrected_x_0, previous_t, next_t, schedule),
            _apply_first_order_step(x, x_0, t, next_t, schedule),
        )
        return (next_x, x, x_0), None

    (sample, _, _), _ = jax.lax.scan(advance_solver, (noise, noise, noise), jnp.arange(steps))
    return jnp.clip(sample, -bound, bound)


def sample_actions(
    denoiser: Denoiser,
    key: Key,
    shape: tuple[int, ...],
    steps: int,
    order: int = 2,
    temperature: float = 1.0,
) -> Array:
    """Returns differentiable samples of `shape` in [-1, 1], from noise times `temperature`."""
    return solve(denoiser, temperature * jax.random.normal(key, shape), steps, 1.0, order)
