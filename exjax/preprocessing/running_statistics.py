"""Running means and variances, for scaling inputs and rewards."""

import jax.numpy as jnp
from flax import struct

from exjax.types import Array


class RunningStatistics(struct.PyTreeNode):
    mean: Array
    variance: Array
    batch_count: Array  # An integer, since a float32 count stops increasing at 2^24.

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> RunningStatistics:
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.int32(0))

    def update(self, batch: Array, rate: float | Array = 0.0) -> RunningStatistics:
        """Returns the statistics with `batch` included, at a weight of at least `rate`."""
        weight = jnp.maximum(1 / (self.batch_count + 1.0), rate)
        offsets = batch - batch[0]  # A float32 sum of values far from zero loses their variation.
        shift = batch[0] - self.mean + offsets.mean(0)
        variance = (1 - weight) * (self.variance + weight * shift**2) + weight * offsets.var(0)
        batch_count = self.batch_count + (self.batch_count < jnp.iinfo(jnp.int32).max)
        return RunningStatistics(self.mean + weight * shift, variance, batch_count)

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance) + 1e-8

    @property
    def is_constant(self) -> Array:
        """Per entry: whether its deviation is within the rounding error of its mean."""
        return jnp.sqrt(self.variance) <= jnp.finfo(jnp.float32).eps * jnp.abs(self.mean)

    def divide_by_deviation(self, x: Array, fill_value: float = 0.0) -> Array:
        """Returns `x` in standard deviations, however small, and `fill_value` if constant."""
        deviation = jnp.sqrt(jnp.where(self.is_constant, 1.0, self.variance))
        return jnp.where(self.is_constant, fill_value, x / deviation)

    def standardize_values(self, x: Array) -> Array:
        return (x - self.mean) / jnp.maximum(self.deviation, 1e-6)
