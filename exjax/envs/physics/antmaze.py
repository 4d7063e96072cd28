"""D4RL's ant in mazes of 4 by 4 cells: TLDR's have no task, and D4RL's have one goal."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.goal_set import GOAL_RADIUS
from exjax.envs.maze.block_layouts import LARGE, MEDIUM, ULTRA, BlockMazeLayout
from exjax.envs.physics.base import Episode
from exjax.envs.physics.locomotion import Ant
from exjax.envs.physics.view import View
from exjax.envs.planar_goals import FixedGoals
from exjax.envs.return_scoring import ReturnScoring
from exjax.types import Array, Key

WALL_HEIGHT = 2


class AntMaze(Ant):
    drawing: ClassVar[str]
    has_reward = False
    camera = "above"
    field, statistics = None, ()

    def __init__(self, bin_size: float = 1.0, **options: Any) -> None:
        self.blocks = BlockMazeLayout.from_drawing(self.drawing)
        super().__init__(**options)
        self.bins, self.wall_map = (
            self.blocks.create_coverage_grid(bin_size),
            self.blocks.create_wall_map(),
        )
        self.goal_set = FixedGoals(self, self.blocks.goals)

    def build_model(self, spec: mujoco.MjSpec) -> mujoco.MjModel:
        half_size = self.blocks.cell_size / 2
        for x, y in self.blocks.block_centers:
            spec.worldbody.add_geom(
                type=mujoco.mjtGeom.mjGEOM_BOX,
                pos=(x, y, WALL_HEIGHT / 2),
                size=(half_size, half_size, WALL_HEIGHT / 2),
                conaffinity=1,
                rgba=(0.45, 0.5, 0.6, 1),
            )
        spec.option.timestep = 0.02
        for actuator in spec.actuators:
            actuator.gear[0] = 30
        for geom in spec.geoms:
            geom.solimp[:3] = 0.8, 0.8, 0.01
        # MJX then tests only the nearest pairs of a capsule and a wall. That drops no contact,
        # since each of the ant's 12 capsules is within touching distance of at most 3 walls.
        spec.delete(spec.numeric("init_qpos"))  # Unused, and MJX misreads numerics that follow it.
        spec.add_numeric(name="max_geom_pairs", size=1, data=[48])
        spec.geom("floor").size[:2] = 100  # Affects rendering only: a plane is infinite.
        spec.body("torso").add_camera(
            name="above", mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM, pos=(0, 0, 12)
        )
        return super().build_model(spec)

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        return jnp.float32(self.terminated(view, episode))

    def _select_default_physics(self, num_envs: int) -> str:
        """MJX orients the friction pyramid differently under an upright leg, so it is opt-in."""
        return "c"


class AntMazeLarge(AntMaze):
    drawing, episode_length = LARGE, 300


class AntMazeUltra(AntMaze):
    drawing, episode_length = ULTRA, 600


class D4RLAntMaze(AntMaze):
    """Reaching the goal, which the ant does not observe, has reward 1 and ends the episode."""

    goal: ClassVar[tuple[int, int]]
    has_reward, episode_length = True, 1000
    return_scoring = ReturnScoring((0.0, 1.0))
    dataset_conventions = DatasetConventions(
        non_reset_flag_names=("terminals",), terminals_end_returns=True
    )

    def __init__(self, bin_size: float = 1.0, **options: Any) -> None:
        super().__init__(bin_size, **options)
        self.goal_set = FixedGoals(self, np.array([self.goal]))
        self.spec = dataclasses.replace(self.spec, stride=25, has_sparse_goal_reward=True)

    def draw_goal(self, key: Key) -> Array:
        offset, jitter = jax.random.uniform(key, (2, 2))
        return jnp.array(self.goal) + offset + jitter / 2

    def terminated(self, view: View, episode: Episode) -> Array:
        return jnp.linalg.norm(view.qpos[:2] - episode.goal) <= GOAL_RADIUS


class D4RLAntMazeMedium(D4RLAntMaze):
    drawing, goal = MEDIUM, (20, 20)


class D4RLAntMazeLarge(D4RLAntMaze):
    drawing, goal = LARGE, (32, 24)
