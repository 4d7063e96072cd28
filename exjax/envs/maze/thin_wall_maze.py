"""A point in a maze. It observes its (x, y), and its action is its displacement."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from exjax.envs.base import Env, Outcome
from exjax.envs.coverage import CoverageGrid
from exjax.envs.goal_set import GOAL_RADIUS
from exjax.envs.maze import parser
from exjax.envs.maze.geometry import WallGrid
from exjax.envs.maze.layouts import MAZES
from exjax.envs.planar_goals import CellGoals, FixedGoals
from exjax.envs.wall_map import WallMap
from exjax.errors import make_unknown_name_error
from exjax.types import Array, Key, Spec

START_CLEARANCE = 0.05
SAMPLED_GOAL_COUNT = 50
WALL_TOLERANCE = 0.1


class Maze(Env):
    """The reward is 1 within `GOAL_RADIUS` of a goal, which does not end the episode."""

    def __init__(
        self,
        walls: WallGrid,
        goals: np.ndarray,
        episode_length: int,
        bin_size: float,
        source: str | None = None,
    ) -> None:
        self.walls, self.goals, self.source = walls, goals, source
        self.has_reward = len(goals) > 0
        self.goal_set = (
            FixedGoals(self, goals)
            if len(goals)
            else CellGoals(self, SAMPLED_GOAL_COUNT, walls.cells)
        )
        self.wall_map = WallMap(
            walls.get_wall_segments(), lambda: walls.landmarks, self.crosses_wall
        )
        self.spec = Spec(obs_size=2, action_size=2, episode_length=episode_length, terminates=False)
        self.bins = CoverageGrid.from_cells(walls.reachable, walls.corner, bin_size)

    def reset(self, key: Key) -> tuple[Array, Array]:
        bounds = 0.5 - START_CLEARANCE * self.walls.closed[self.walls.start]
        position = jax.random.uniform(key, (2,), minval=-bounds[:, 0], maxval=bounds[:, 1])
        return position, position

    def step(self, state: Array, action: Array) -> tuple[Array, Outcome]:
        position = self.walls.move_point(state, jnp.clip(action, -1, 1))
        at_goal = jnp.any(jnp.linalg.norm(position - self.goals, axis=-1) <= GOAL_RADIUS)
        return position, Outcome(position, at_goal.astype(jnp.float32), jnp.array(False))

    def crosses_wall(self, start: Array, end: Array) -> Array:
        """Returns whether walls deflect a move from `start` to `end` by over `WALL_TOLERANCE`.

        The move is split in four, since `WallGrid.move_point` covers at most one cell.
        """
        position = start
        for _ in range(4):
            position = self.walls.move_point(position, jnp.clip((end - start) / 4, -1, 1))
        return jnp.abs(position - end).max() > WALL_TOLERANCE


def make(
    name: str, episode_length: int = 50, bin_size: float | None = None, source: str | None = None
) -> Maze:
    """Builds a built-in maze, or the maze file `name`. `source` replaces the file's contents."""
    if name in MAZES:
        paper_bin_size, drawing = MAZES[name]
        walls = parser.parse_drawing(drawing)
        return Maze(walls, np.zeros((0, 2)), episode_length, bin_size or paper_bin_size)
    if source is None:
        path = Path(name).expanduser()
        if name == path.stem and not path.is_file():
            raise make_unknown_name_error("maze", name, MAZES)
        source = parser.read_maze_file(path)
    return Maze(*parser.parse_cells(source, name), episode_length, bin_size or 0.1, source)
