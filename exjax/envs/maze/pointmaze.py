"""TLDR's ant mazes with a point in place of the ant, which trains in minutes on a CPU."""

import jax
import jax.numpy as jnp

from exjax.envs.base import Env, Outcome
from exjax.envs.maze.block_layouts import LARGE, ULTRA, BlockMazeLayout
from exjax.envs.planar_goals import FixedGoals
from exjax.types import Array, Key, Spec

SPEED = 0.6  # The longest step along each axis.
START_NOISE = 0.1


class PointMaze(Env):
    has_reward = False

    def __init__(self, blocks: BlockMazeLayout, episode_length: int, bin_size: float) -> None:
        self.blocks, self.bins = blocks, blocks.create_coverage_grid(bin_size)
        self.goal_set, self.wall_map = FixedGoals(self, blocks.goals), blocks.create_wall_map()
        self.spec = Spec(obs_size=2, action_size=2, episode_length=episode_length, terminates=False)

    def reset(self, key: Key) -> tuple[Array, Array]:
        position = jax.random.uniform(key, (2,), minval=-START_NOISE, maxval=START_NOISE)
        return position, position

    def step(self, state: Array, action: Array) -> tuple[Array, Outcome]:
        """Moves along x and then along y. A move that would end in a wall is skipped."""
        position = state
        for move in jnp.diag(SPEED * jnp.clip(action, -1, 1)):
            position = jnp.where(self.blocks.is_free(position + move), position + move, position)
        return position, Outcome(position, jnp.float32(0), jnp.array(False))


def make(name: str, bin_size: float = 1.0) -> PointMaze:
    drawing, episode_length = {"large": (LARGE, 150), "ultra": (ULTRA, 300)}[name]
    return PointMaze(BlockMazeLayout.from_drawing(drawing), episode_length, bin_size)
