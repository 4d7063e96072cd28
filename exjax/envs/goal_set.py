"""The goals that a goal-conditioned agent is evaluated on."""

import abc

from exjax.types import Array, Key

#: A goal is reached at this distance or less.
GOAL_RADIUS = 0.5


class GoalSet(abc.ABC):
    """Samples goal positions, converts them to observations, and tests for success."""

    #: The number of goals in one evaluation.
    count: int

    @abc.abstractmethod
    def sample_positions(self, key: Key) -> Array:
        """Returns [count, position_size]. A position is usually (x, y)."""

    @abc.abstractmethod
    def create_observation(self, position: Array, key: Key) -> Array:
        """Returns the [obs_size] observation that an agent is given as the goal at `position`."""

    @abc.abstractmethod
    def compute_distance(self, obs: Array, goal: Array) -> Array:
        """Returns the true distance between two [..., obs_size] arrays, which broadcast."""

    def is_reached(self, obs: Array, goal: Array) -> Array:
        """Returns whether `obs` achieves `goal`. Shapes are as in `compute_distance`."""
        return self.compute_distance(obs, goal) <= GOAL_RADIUS
