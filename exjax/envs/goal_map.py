"""The conversion of a `desired_goal` to a goal observation, as data that a run can store."""

from typing import NamedTuple

import numpy as np


class GoalMap(NamedTuple):
    """A goal is `start_state`, with slopes × desired_goal[elements] + offsets at `indices`."""

    start_state: list[float]
    indices: list[int]
    elements: list[int]
    slopes: list[float]
    offsets: list[float]

    def create_goals(self, desired_goals: np.ndarray) -> np.ndarray:
        """Maps [..., goal_size] to [..., obs_size]."""
        goals = np.tile(np.float32(self.start_state), (*desired_goals.shape[:-1], 1))
        goals[..., self.indices] = desired_goals[..., self.elements] * self.slopes + self.offsets
        return goals
