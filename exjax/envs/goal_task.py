"""The goals of an environment that samples one at each reset and tests it itself."""

import abc

from exjax.envs.goal_map import GoalMap
from exjax.types import Array, PyTree


class GoalTask(abc.ABC):
    """In an evaluation it takes precedence over `Env.goal_set`."""

    @abc.abstractmethod
    def create_goal(self, state: PyTree, obs: Array) -> Array:
        """Returns the [obs_size] goal for an agent whose episode starts at `state` and `obs`."""

    def get_goal_map(self) -> GoalMap | None:
        """Returns how a loaded policy makes a goal of `desired_goal`, if it can."""
        return None

    @abc.abstractmethod
    def get_success(self, state: PyTree) -> Array:
        """Returns 1 if the step to `state` reached the goal, else 0, or NaN if that is unknown."""

    @abc.abstractmethod
    def compute_distance(self, obs: Array, goal: Array) -> Array:
        """Returns the true distance between two [..., obs_size] arrays, which broadcast."""
