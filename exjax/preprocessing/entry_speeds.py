"""Weights and a time scale, from how fast each entry of the observation changes."""

import jax.numpy as jnp

from exjax.types import Array

REFERENCE_SIZE = 2  # The observation size whose weights are all 1.
STATIC_SPEED = 1e-4  # A slower entry is static: only a reset changes it, as with a target position.
HALF_WEIGHT_RATIO = 2.5  # An entry this many times as fast as the reference has weight ½.
UNIT_TIME_SPEED = 0.18  # The reference speed at which the time scale is 1.


def compute_relative_speed(delta_variance: Array, variance: Array) -> Array:
    """Returns the standard deviation of s' − s over that of s, or 0 where s is constant."""
    return jnp.sqrt(jnp.where(variance > 0, delta_variance / variance, 0.0))


def compute_reference_speed(speed: Array) -> Array:
    """Returns the second lowest `speed` that is not static, or the only one, or infinity."""
    is_moving = speed > STATIC_SPEED
    index = jnp.clip(is_moving.sum(), 1, REFERENCE_SIZE) - 1
    return jnp.sort(jnp.where(is_moving, speed, jnp.inf))[index]


def compute_time_scale(speed: Array, max_time_scale: int) -> Array:
    """Returns the steps in which slow entries move by `UNIT_TIME_SPEED`, from one-step `speed`."""
    return jnp.clip(UNIT_TIME_SPEED / compute_reference_speed(speed), 1, max_time_scale)


def compute_entry_weights(speed: Array, min_weight: float | Array) -> Array:
    """Returns [obs_size] weights that favor slow entries, with squares that sum to 2.

    The two slowest entries that are not static have full weight. Static entries have none, since
    no action affects them, unless all entries are static.

    Args:
        speed: The standard deviation of each entry's change over that of the entry, [obs_size].
        min_weight: The relative weight of the fastest entries.
    """
    is_moving = speed > STATIC_SPEED
    slowness = 1 / (1 + (speed / (HALF_WEIGHT_RATIO * compute_reference_speed(speed))) ** 4)
    weights = jnp.where(is_moving | ~is_moving.any(), jnp.maximum(slowness, min_weight), 0.0)
    return weights * jnp.sqrt(REFERENCE_SIZE / jnp.sum(weights**2))


def compute_fourier_weights(speed: Array) -> Array:
    """Returns [obs_size] factors of the Fourier frequencies, from `speed` [obs_size].

    The frequencies fall as the number of slow entries rises: samples of a larger space are further
    apart, and features that decorrelate between neighboring samples do not generalize.
    """
    weights = compute_entry_weights(speed, 0.0)
    return weights * weights.max()
