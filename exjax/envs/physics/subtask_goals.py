"""The kitchen's goals, which are poses of its objects."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from exjax.envs.goal_set import GoalSet
from exjax.envs.physics.kitchen_subtasks import START, Subtask, check_subtasks, set_subtask_pose
from exjax.errors import InputError
from exjax.types import Array, Key


class SubtaskGoals(GoalSet):
    """A goal is the start qpos with one subtask achieved. The other objects may be anywhere."""

    def __init__(self, subtasks: Sequence[Subtask]) -> None:
        self.subtasks, self.count = subtasks, len(subtasks)

    def sample_positions(self, key: Key) -> Array:
        """Returns [count, qpos_size]."""
        return jnp.float32(
            np.array([set_subtask_pose(START, subtask) for subtask in self.subtasks])
        )

    def create_observation(self, position: Array, key: Key) -> Array:
        if position.shape != START.shape:
            raise InputError("the kitchen's goals are poses of its objects, not (x, y) positions")
        return position

    def compute_distance(self, obs: Array, goal: Array) -> Array:
        distances = jnp.stack([subtask.compute_distance(obs) for subtask in self.subtasks], -1)
        return jnp.sum(distances * check_subtasks(self.subtasks, goal), -1)

    def is_reached(self, obs: Array, goal: Array) -> Array:
        is_required = check_subtasks(self.subtasks, goal)
        return jnp.all(check_subtasks(self.subtasks, obs) | ~is_required, -1)
