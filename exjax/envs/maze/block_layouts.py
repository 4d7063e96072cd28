"""D4RL's mazes, whose walls are solid square blocks."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from exjax.envs.coverage import CoverageGrid
from exjax.envs.maze.geometry import WallGrid
from exjax.envs.maze.parser import parse_cells
from exjax.envs.wall_map import ShortestPathDistances, WallMap
from exjax.types import Array

# y grows from one row to the next. G marks the goals that TLDR is evaluated on.
MEDIUM = """
########
#S.##..#
#..#...#
##...###
#..#...#
#.#..#.#
#...#..#
########
"""
LARGE = """
############
#S...#G....#
#.##.#.#.#.#
#....G.#..G#
#.####.###.#
#.G#.#.....#
##.#.#.#.###
#..#G.G#.G.#
############
"""
ULTRA = """
################
#S..G...#..G..G#
#.###G#.#G##.#.#
#.###.#G...#.#.#
#..G#.##.###G#.#
#G#...#G..G...G#
#...#G..#.###.##
#.#G###.#..G#.##
#G.....G#.#..G.#
##.##G#...####.#
##.#..#.#G....G#
################
"""


@dataclasses.dataclass(frozen=True, eq=False)
class BlockMazeLayout:
    """Cells of side `cell_size`, with the start cell's center at the origin."""

    walls: WallGrid
    goals: np.ndarray  # [goal, (x, y)]
    cell_size: int

    @classmethod
    def from_drawing(cls, drawing: str, cell_size: int = 4) -> BlockMazeLayout:
        walls, goal_cells = parse_cells("\n".join(drawing.split()[::-1]), "maze")
        return cls(walls, cell_size * goal_cells, cell_size)

    @property
    def block_centers(self) -> np.ndarray:
        """[block, (x, y)]: the centers of the wall blocks."""
        return self.cell_size * (np.argwhere(~self.walls.reachable) - self.walls.start)

    def create_coverage_grid(self, size: float) -> CoverageGrid:
        area = np.kron(self.walls.reachable, np.ones((self.cell_size, self.cell_size)))
        x, y = self.walls.corner
        return CoverageGrid.from_cells(area, (self.cell_size * x, self.cell_size * y), size)

    def is_free(self, position: Array) -> Array:
        column, row = jnp.round(position / self.cell_size).astype(int) + jnp.array(self.walls.start)
        return jnp.asarray(self.walls.reachable)[column, row]

    def create_wall_map(self) -> WallMap:
        return WallMap(self.cell_size * self.walls.get_wall_segments(), self.get_shortest_paths)

    def get_shortest_paths(self) -> ShortestPathDistances:
        positions, path_lengths = self.walls.landmarks
        return ShortestPathDistances(self.cell_size * positions, path_lengths)
