"""Gymnasium's goal environments, which observe `achieved_goal` and `desired_goal`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.envs.base import Env
from exjax.envs.goal_map import GoalMap
from exjax.envs.goal_task import GoalTask
from exjax.envs.planar_goals import FixedGoals
from exjax.envs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, ActionCodec, ObservationCodec
from exjax.errors import InputError
from exjax.types import Array, Key

PROBE_EPISODE_COUNT, PROBE_STEP_COUNT = 10, 4
#: The residual of an exact linear relation, relative to the standard deviation of the entry.
LINEAR_TOLERANCE = 1e-4


class GymnasiumGoalTask(GoalTask):
    """An agent's goal is its start state, moved to where `achieved_goal` equals `desired_goal`.

    Entries that are copies or linear functions of one element of `achieved_goal` move with it.
    They are found by comparing values in a few short episodes of `instance`.
    """

    def __init__(self, instance: Any, codec: ObservationCodec, action_codec: ActionCodec) -> None:
        states, achieved, self.example_goals = _sample_steps(instance, codec, action_codec)
        self.example_state = states[0]
        own_indices = codec.achieved_goal_indices
        #: The state's index of each element of `achieved_goal` that it has.
        self.indices = dict(enumerate(own_indices)) if len(own_indices) == codec.goal_size else {}
        self._desired_indices = np.array(codec.get_indices(DESIRED_GOAL), int)
        relations = {index: (element, 1.0, 0.0) for element, index in self.indices.items()}
        for index in sorted({*range(codec.size)} - {*relations, *self._desired_indices}):
            if relation := _find_linear_relation(states[:, index], achieved):
                relations[index] = relation
                if relation[1:] == (1.0, 0.0):
                    self.indices.setdefault(relation[0], index)
        self._moved_indices = np.array([*relations], int)
        elements, self._slopes, self._offsets = np.reshape([*relations.values()], (-1, 3)).T
        self._elements = elements.astype(int)

    def create_goal(self, state: Any, obs: Array) -> Array:
        return self.move_to_goal(
            obs, obs[self._desired_indices] if state.goal is None else state.goal
        )

    def move_to_goal(self, obs: Array, desired_goal: Array) -> Array:
        if not len(self._moved_indices):
            raise InputError(
                f"the state has no entry of {ACHIEVED_GOAL}, so it cannot express a goal; add "
                f"{ACHIEVED_GOAL} to observation_keys"
            )
        values = self._slopes * desired_goal[self._elements] + self._offsets
        return obs.at[self._moved_indices].set(values)

    def get_goal_map(self) -> GoalMap | None:
        if not len(self._moved_indices):
            return None
        arrays = self._moved_indices, self._elements, self._slopes, self._offsets
        return GoalMap(self.example_state.tolist(), *(array.tolist() for array in arrays))

    def get_success(self, state: Any) -> Array:
        return state.success

    def compute_distance(self, obs: Array, goal: Array) -> Array:
        _, first = np.unique(self._elements, return_index=True)
        indices = [self.indices.get(self._elements[i], self._moved_indices[i]) for i in first]
        slopes = [1.0 if self._elements[i] in self.indices else self._slopes[i] for i in first]
        return jnp.linalg.norm((obs - goal)[..., np.array(indices)] / np.array(slopes), axis=-1)


class PlanarTaskGoals(FixedGoals):
    """Goals at any (x, y), for a `task` whose `desired_goal` is one."""

    def __init__(self, env: Env, task: GymnasiumGoalTask) -> None:
        super().__init__(env, task.example_goals)
        self._task = task

    def create_observation(self, position: Array, key: Key) -> Array:
        return self._task.move_to_goal(jnp.asarray(self._task.example_state), position)


def compute_success(instance: Any, obs: Mapping[str, Any], info: Mapping[str, Any]) -> float:
    """Returns the environment's own test of a step as 0 or 1, or NaN if it has none."""
    for key in ("success", "is_success"):
        if key in info:
            return float(np.all(value) if isinstance(value := info[key], np.ndarray) else value)
    achieved, desired = obs[ACHIEVED_GOAL], obs[DESIRED_GOAL]
    with contextlib.suppress(AttributeError, NotImplementedError):
        is_terminal = instance.get_wrapper_attr("compute_terminated")
        if is_terminal(desired, desired, info):  # A continuing task never terminates.
            return float(np.all(is_terminal(achieved, desired, info)))
    with contextlib.suppress(AttributeError, NotImplementedError):
        get_reward = instance.get_wrapper_attr("compute_reward")
        return float(
            np.all(get_reward(achieved, desired, info) >= get_reward(desired, desired, info))
        )
    return np.nan


def _sample_steps(
    instance: Any, codec: ObservationCodec, action_codec: ActionCodec
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns states and achieved goals under random actions, and each episode's desired goal."""
    rng = np.random.default_rng(0)
    states, achieved_goals, desired_goals = [], [], []

    def record_obs(obs: Any) -> None:
        states.append(codec.encode(obs))
        achieved_goals.append(codec.encode_goal({DESIRED_GOAL: obs[ACHIEVED_GOAL]}))

    for seed in range(PROBE_EPISODE_COUNT):
        record_obs(obs := instance.reset(seed=seed)[0])
        desired_goals.append(codec.encode_goal(obs))
        for vector in rng.uniform(-1, 1, (PROBE_STEP_COUNT, action_codec.size)):
            obs, _, terminated, truncated, _ = instance.step(action_codec.decode(vector))
            record_obs(obs)
            if terminated or truncated:
                break
    return np.array(states), np.array(achieved_goals), np.array(desired_goals)


def _find_linear_relation(
    values: np.ndarray, achieved: np.ndarray
) -> tuple[int, float, float] | None:
    """Returns (element, slope, offset) such that values = slope × achieved[:, element] + offset."""
    if values.any():
        for element in np.flatnonzero((achieved == values[:, None]).all(0)).tolist():
            return element, 1.0, 0.0
    for element, column in enumerate(achieved.T.astype(float)):
        # A line passes through any two points.
        if (
            len(np.unique(column)) > 3
            and np.ptp(values) > 0
            and np.isfinite(np.stack([column, values])).all()
        ):
            slope, offset = np.polynomial.polynomial.polyfit(column, values, 1)[::-1]
            if np.abs(slope * column + offset - values).max() <= LINEAR_TOLERANCE * values.std():
                return element, float(slope), float(offset)
    return None
