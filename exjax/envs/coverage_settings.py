"""The `coverage.*` settings: bins and goal positions over chosen entries of the observation."""

import copy
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import MinLen

from exjax.envs.base import Env
from exjax.envs.coverage import MAX_BINS, CoverageGrid
from exjax.envs.planar_goals import PlanarGoals
from exjax.errors import InputError
from exjax.settings import Count, NonNegativeInt, Rate, Settings
from exjax.types import Array, Key

DEFAULT_BIN_COUNT = 40
DEFAULT_GOAL_TOLERANCE = 0.05
GOAL_COUNT = 20


class CoverageConfig(Settings):
    """A single value of `low`, `high` or `bin_count` applies to each index."""

    #: One or two observation indices for coverage, heat maps and goals. None: the default position.
    indices: Annotated[tuple[NonNegativeInt, ...], MinLen(1)] | NonNegativeInt | None = None
    low: tuple[float, ...] | float | None = None  # Lower bounds. None: the observation space's.
    high: tuple[float, ...] | float | None = None  # Upper bounds. None: the observation space's.
    bin_count: tuple[Count, ...] | Count | None = None  # Bins per index. None: 40.
    #: The distance at which a goal is reached, as a fraction of `high - low`. None: 0.05.
    goal_tolerance: Rate | None = None

    def check_consistency(self) -> None:
        if self.indices is None:
            for name in (name for name, value in vars(self).items() if value is not None):
                raise InputError(f"coverage.{name} has no effect without coverage.indices")
            return
        index_count = np.size(self.indices)
        if index_count > 2 or len(np.unique(self.indices)) < index_count:
            raise InputError(f"coverage.indices={self.indices}: expected 1 or 2 distinct indices")
        for name in ("low", "high", "bin_count"):
            if isinstance(value := getattr(self, name), tuple) and len(value) != index_count:
                raise InputError(
                    f"coverage.{name}={value}: expected one number, or one for each of "
                    f"coverage.indices={self.indices}"
                )


class RangeGoals(PlanarGoals):
    """Uniform over `grid`. A goal is a start observation with the entries `grid.indices` set."""

    def __init__(self, env: Env, grid: CoverageGrid, tolerance: float) -> None:
        super().__init__(env, GOAL_COUNT)
        self.indices, self.tolerance = np.array(grid.indices), tolerance
        self.low, self.high = np.reshape(grid.extent, (2, 2)).T

    def sample_positions(self, key: Key) -> Array:
        positions = jax.random.uniform(key, (self.count, 2), minval=self.low, maxval=self.high)
        return positions.at[:, len(self.indices) :].set(0)

    def create_observation(self, position: Array, key: Key) -> Array:
        return self.env.reset(key)[1].at[self.indices].set(position[: len(self.indices)])

    def is_reached(self, obs: Array, goal: Array) -> Array:
        # Relative to each range, since the entries may have different units.
        offset = (self.env.position(obs) - self.env.position(goal)) / (self.high - self.low)
        return jnp.linalg.norm(offset, axis=-1) <= self.tolerance


def apply_coverage(env: Env, config: CoverageConfig) -> None:
    """Replaces `env.position` and `env.bins`, and adds goals if `env` has none."""
    if config.indices is None:
        return
    stack, grid = env.spec.pixels, _create_grid(env, config)
    if isinstance(env.goal_set, PlanarGoals):
        env.goal_set.env = copy.copy(env)  # Its distances stay in the default position.

    def select_position(obs: Array) -> Array:
        entries = (stack.get_state(obs) if stack else obs)[..., np.array(grid.indices)]
        # With one index, y is 0.
        return entries if len(grid.indices) == 2 else jnp.concatenate([entries, 0 * entries], -1)

    vars(env).update(bins=grid, position=select_position)  # `env` may be a frozen dataclass.
    if env.goal_set is None and not stack:
        tolerance = config.goal_tolerance or DEFAULT_GOAL_TOLERANCE
        vars(env)["goal_set"] = RangeGoals(env, grid, tolerance)
    elif config.goal_tolerance is not None:
        raise InputError(
            "coverage.goal_tolerance has no effect on an environment with its own goals or pixels"
        )


def _create_grid(env: Env, config: CoverageConfig) -> CoverageGrid:
    indices = np.atleast_1d(np.asarray(config.indices))
    size = env.spec.pixels.state_size if env.spec.pixels else env.spec.obs_size
    if indices.max() >= size:
        raise InputError(f"coverage.indices={config.indices}: the observation has {size} entries")

    def resolve_bound(name: str, value: Any, side: int) -> np.ndarray:
        if value is None and (bounds := getattr(env, "observation_bounds", None)) is not None:
            value = bounds[side][indices]
        if value is None or not np.isfinite(value).all():
            raise InputError(
                f"set coverage.{name}: the observation has no finite bounds at "
                f"coverage.indices={config.indices}"
            )
        return np.broadcast_to(np.float64(value), indices.shape)

    low, high = resolve_bound("low", config.low, 0), resolve_bound("high", config.high, 1)
    if not (low < high).all():
        raise InputError(f"coverage.low={low.tolist()} must be below coverage.high={high.tolist()}")
    bin_counts = np.broadcast_to(config.bin_count or DEFAULT_BIN_COUNT, indices.shape).tolist()
    if math.prod(bin_counts) > MAX_BINS:
        raise InputError(
            f"coverage.bin_count={config.bin_count} gives more than the limit of {MAX_BINS:,} bins"
        )
    return CoverageGrid.from_ranges(indices.tolist(), low.tolist(), high.tolist(), bin_counts)
