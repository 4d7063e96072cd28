"""Goal sets whose goals are (x, y) positions."""

import jax
import jax.numpy as jnp
import numpy as np

from exjax.envs.base import Env
from exjax.envs.goal_set import GoalSet
from exjax.types import Array, Key


class PlanarGoals(GoalSet):
    """A goal is a start observation moved to (x, y). Distance is Euclidean in `env.position`."""

    def __init__(self, env: Env, count: int) -> None:
        self.env, self.count = env, count

    def create_observation(self, position: Array, key: Key) -> Array:
        return self.env.reset(key)[1].at[:2].set(position)

    def compute_distance(self, obs: Array, goal: Array) -> Array:
        return jnp.linalg.norm(self.env.position(obs) - self.env.position(goal), axis=-1)


class FixedGoals(PlanarGoals):
    """The same [goal, (x, y)] `positions` in every evaluation."""

    def __init__(self, env: Env, positions: np.ndarray) -> None:
        super().__init__(env, len(positions))
        self.positions = positions

    def sample_positions(self, key: Key) -> Array:
        return jnp.float32(self.positions)


class UniformGoals(PlanarGoals):
    """Uniform over the rectangle from `-bounds` to `bounds`."""

    def __init__(self, env: Env, count: int, bounds: tuple[float, float]) -> None:
        super().__init__(env, count)
        self.bounds = bounds

    def sample_positions(self, key: Key) -> Array:
        return jax.random.uniform(key, (self.count, 2), minval=-1) * jnp.array(self.bounds)


class CellGoals(PlanarGoals):
    """Uniform over the unit squares whose centers are the [cell, (x, y)] `cells`."""

    def __init__(self, env: Env, count: int, cells: np.ndarray) -> None:
        super().__init__(env, count)
        self.cells = cells

    def sample_positions(self, key: Key) -> Array:
        cell_key, offset_key = jax.random.split(key)
        cells = jax.random.choice(cell_key, jnp.float32(self.cells), (self.count,))
        return cells + jax.random.uniform(offset_key, cells.shape, minval=-0.5, maxval=0.5)
