"""Observation preprocessing: angle wrapping, standardization, then Fourier features."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Gt
from flax import struct

from exjax.data.buffer import Buffer, BufferIndex
from exjax.errors import InputError
from exjax.networks.layers import compute_fourier_features
from exjax.preprocessing.entry_speeds import compute_fourier_weights, compute_relative_speed
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.settings import STATIC, NonNegativeInt, Positive, Settings, UnitInterval
from exjax.types import Array, Batch, FrameStack, Key, Spec

MIN_DEVIATION = 1e-4  # Avoids amplifying the rounding error of a constant entry.
MIN_SPEED = 1e-4  # In standard deviations per step. An entry may change only at resets.
HALF_WEIGHT_SPEED = 2.5  # An entry this many times as fast as the slowest has weight ½.


class PreprocessorState(struct.PyTreeNode):
    moments: RunningStatistics
    frequencies: Array
    delta_statistics: RunningStatistics | None = None  # Of s' − s.
    edges: Array | None = None  # [obs, quantile], for a dataset.
    angles: tuple[int, ...] = struct.field(pytree_node=False, default=())
    pixels: FrameStack | None = struct.field(pytree_node=False, default=None)
    scale_invariant: bool = struct.field(pytree_node=False, default=False)

    @property
    def slow_feature_weights(self) -> Array | float:
        """Per entry: near 1 if its relative speed is close to the slowest entry's, else near 0."""
        if self.delta_statistics is None:
            return 1.0
        if self.scale_invariant:
            delta_deviation = jnp.sqrt(self.delta_statistics.variance)
            speed = self.moments.divide_by_deviation(delta_deviation, 1.0) + MIN_SPEED
        else:
            speed = (self.delta_statistics.deviation + MIN_DEVIATION) / (
                self.moments.deviation + MIN_DEVIATION
            )
        return 1 / (1 + (speed / (HALF_WEIGHT_SPEED * speed.min())) ** 4)

    @property
    def relative_speed(self) -> Array:
        """Per entry: the standard deviation of s' − s over that of s, or 0 for a constant."""
        assert self.delta_statistics is not None
        return compute_relative_speed(self.delta_statistics.variance, self.moments.variance)

    def wrap_angles(self, obs: Array) -> Array:
        """Returns `obs` with angles in [−π, π), which makes it invariant to full rotations."""
        if not self.angles:
            return obs
        is_angle = np.isin(np.arange(obs.shape[-1]), self.angles)
        return jnp.where(is_angle, (obs + jnp.pi) % (2 * jnp.pi) - jnp.pi, obs)


class ObservationPreprocessor(Settings):
    wrap_angles: bool = False  # Wraps the environment's unbounded angles to [−π, π).
    standardize: bool = False  # Standardizes by the running mean and variance.
    #: Standardizes entries of any magnitude, and maps constant ones to 0. If false, a standard
    #: deviation below 1e-4 counts as 1e-4.
    scale_invariant: bool = False
    #: Standardizes by the environment's fixed statistics, if it has any.
    use_env_statistics: bool = False
    clip: Positive = 5.0  # Bound on standardized entries, in standard deviations.
    #: The number of random Fourier frequencies. 0: no Fourier features.
    frequencies: NonNegativeInt = 0
    #: Their standard deviation, in cycles per unit of input.
    frequency_scale: Annotated[float, Gt(0), STATIC] = 1.0
    favour_slow: bool = False  # Gives more weight to entries that change slowly, such as positions.
    #: With `favour_slow`, the weight of fast entries in TLDR's goal features.
    fast_feature_weight: UnitInterval = 0.1
    #: With `favour_slow`, lowers the Fourier frequencies as the number of slow entries rises.
    adapt_frequencies: bool = False

    def check_consistency(self) -> None:
        if self.standardize and self.use_env_statistics:
            raise InputError("standardize and use_env_statistics are mutually exclusive")
        if self.favour_slow and not self.standardize:
            raise InputError("favour_slow=True needs standardize=True")
        if self.adapt_frequencies and not self.favour_slow:
            raise InputError("adapt_frequencies=True needs favour_slow=True")

    def init(self, key: Key, spec: Spec) -> PreprocessorState:
        if spec.pixels:
            return PreprocessorState(RunningStatistics.create(), jnp.zeros(0), pixels=spec.pixels)
        directions = jax.random.normal(key, (spec.obs_size, self.frequencies))
        angles = spec.angles if self.wrap_angles else ()
        moments = RunningStatistics.create((spec.obs_size,))
        delta_statistics = moments if self.favour_slow else None
        if self.use_env_statistics and spec.statistics:
            mean, deviation = jnp.array(spec.statistics)
            moments = moments.replace(mean=mean, variance=deviation**2)
        return PreprocessorState(
            moments,
            self.frequency_scale * directions,
            delta_statistics,
            angles=angles,
            scale_invariant=self.scale_invariant,
        )

    def update(self, state: PreprocessorState, batch: Batch) -> PreprocessorState:
        if not self.standardize:
            return state
        delta_statistics = state.delta_statistics and state.delta_statistics.update(
            batch.next_obs - batch.obs
        )
        return state.replace(
            moments=state.moments.update(state.wrap_angles(batch.next_obs)),
            delta_statistics=delta_statistics,
        )

    def scale(self, state: PreprocessorState, obs: Array) -> Array:
        """Returns the input of rewards: scaled `obs`, or of frame stacks, the unscaled images."""
        if state.pixels:
            return state.pixels.images(obs).reshape(*obs.shape[:-1], -1)
        obs = state.wrap_angles(obs)
        if self.use_env_statistics:
            return (obs - state.moments.mean) / state.moments.deviation
        if not self.standardize:
            return obs
        centered = obs - state.moments.mean
        if self.scale_invariant:
            scaled = state.moments.divide_by_deviation(centered)
        else:
            scaled = centered / jnp.maximum(state.moments.deviation, MIN_DEVIATION)
        return jnp.clip(scaled, -self.clip, self.clip)

    def scale_batch(self, state: PreprocessorState, batch: Batch) -> Batch:
        return batch.map_observations(lambda obs: self.scale(state, obs))

    def compute_features(self, state: PreprocessorState, scaled: Array) -> Array:
        """Returns the input of actors and critics: `scaled` and its Fourier features."""
        return self._append_fourier_features(state, scaled, scaled)

    def compute_goal_features(self, state: PreprocessorState, scaled: Array) -> Array:
        """As `compute_features`, with fast entries weighted by `fast_feature_weight`."""
        weights = (
            self.fast_feature_weight + (1 - self.fast_feature_weight) * state.slow_feature_weights
        )
        return self._append_fourier_features(
            state, weights * scaled if self.favour_slow else scaled, scaled
        )

    def prepared(self, state: PreprocessorState, obs: Array) -> Array:
        """Returns the features of unscaled `obs`: `scale`, then `compute_features`."""
        return self.compute_features(state, self.scale(state, obs))

    def _append_fourier_features(
        self, state: PreprocessorState, features: Array, scaled: Array
    ) -> Array:
        if not self.frequencies:
            return features
        weights = (
            compute_fourier_weights(state.relative_speed)
            if self.adapt_frequencies
            else state.slow_feature_weights
        )
        fourier_features = compute_fourier_features(weights * scaled, state.frequencies)
        return jnp.concatenate([features, fourier_features], -1)


FIT_ROWS = 2**17 - 1


def encode_piecewise_linear(x: Array, edges: Array) -> Array:
    """Returns, per entry of `x` and interval of its `edges`, a linear ramp from −½ to ½."""
    fraction = (x[..., None] - edges[:, :-1]) / jnp.maximum(jnp.diff(edges), MIN_DEVIATION)
    return jnp.clip(fraction, 0, 1).reshape(*x.shape[:-1], edges[:, 1:].size) - 0.5


class DatasetPreprocessor(ObservationPreprocessor):
    standardize: bool = True  # Standardizes by the dataset's mean and variance.
    clip: Positive = 100.0  # Bound on standardized entries, in standard deviations.
    #: Bins per entry of a piecewise linear encoding (Gorishniy et al., 2022). States accumulate on
    #: both sides of a thin wall, so one narrow bin separates the sides.
    quantiles: NonNegativeInt = 0

    def init(self, key: Key, spec: Spec) -> PreprocessorState:
        edges = jnp.zeros((spec.obs_size, self.quantiles + 1)) if self.quantiles else None
        return super().init(key, spec).replace(edges=edges)

    def fitted(self, state: PreprocessorState, buffer: Buffer) -> PreprocessorState:
        """Returns `state` with the statistics of evenly spaced rows of `buffer`."""
        rows = jnp.array(np.arange(0, buffer.rows, -(-buffer.rows // FIT_ROWS)))
        batch = buffer.get_n_step_batch(BufferIndex(jnp.zeros_like(rows), rows), 1, 0)
        state = self.update(state, batch)
        if not self.quantiles:
            return state
        levels = jnp.linspace(0, 1, self.quantiles + 1)
        return state.replace(edges=jnp.quantile(self.scale(state, batch.obs), levels, axis=0).T)

    def denormalize_observations(self, state: PreprocessorState, scaled: Array) -> Array:
        if not (self.standardize or self.use_env_statistics):
            return scaled
        if self.scale_invariant:
            return state.moments.mean + scaled * jnp.sqrt(state.moments.variance)
        return state.moments.mean + scaled * jnp.maximum(state.moments.deviation, MIN_DEVIATION)

    def compute_features(self, state: PreprocessorState, scaled: Array) -> Array:
        features = super().compute_features(state, scaled)
        if state.edges is None:
            return features
        return jnp.concatenate([features, encode_piecewise_linear(scaled, state.edges)], -1)
