"""The geometry of every point maze: unit cells with thin walls on their edges."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from scipy.sparse import coo_array, csgraph

from exjax.envs.wall_map import ShortestPathDistances
from exjax.types import Array

#: The distance from a wall at which a blocked point stops.
WALL_CLEARANCE = 0.005
MAX_LANDMARKS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class WallGrid:
    """Cells are centered on integer coordinates, with y up and the start cell at (0, 0)."""

    #: [column, row, axis, side]: whether a cell has a wall on its low (0) or high (1) side.
    closed: np.ndarray
    #: The column and row of the start cell.
    start: tuple[int, int]

    @property
    def corner(self) -> tuple[float, float]:
        return -self.start[0] - 0.5, -self.start[1] - 0.5

    @functools.cached_property
    def reachable(self) -> np.ndarray:
        """[column, row]: the cells that are connected to the start."""
        reached = np.zeros(self.closed.shape[:2], bool)
        frontier = [self.start]
        while frontier:
            x, y = frontier.pop()
            if not reached[x, y]:
                reached[x, y] = True
                neighbors = [(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)]
                sides = zip(neighbors, self.closed[x, y].flat, strict=True)
                frontier += [cell for cell, closed in sides if not closed]
        return reached

    @property
    def cells(self) -> np.ndarray:
        """[cell, (x, y)]: the centers of the reachable cells."""
        return np.argwhere(self.reachable) - self.start

    @functools.cached_property
    def landmarks(self) -> ShortestPathDistances:
        """The reachable cells, or in a large maze an even sample of them."""
        cell_ids = np.arange(self.reachable.size).reshape(self.reachable.shape)
        x, y, axis = np.nonzero(~self.closed[..., 1] & self.reachable[..., None])
        edges = cell_ids[x, y], cell_ids[x + (axis == 0), y + (axis == 1)]
        graph = coo_array((np.ones(len(x)), edges), shape=(cell_ids.size, cell_ids.size)).tocsr()
        stride = -(-len(self.cells) // MAX_LANDMARKS)
        landmark_ids = cell_ids[self.reachable][::stride]
        path_lengths = csgraph.dijkstra(graph, directed=False, indices=landmark_ids)
        return ShortestPathDistances(self.cells[::stride], path_lengths[:, landmark_ids])

    def get_wall_segments(self) -> np.ndarray:
        """Returns [wall, endpoint, (x, y)]: the walls around the reachable cells."""
        x, y, axis, side = np.nonzero(self.closed & self.reachable[..., None, None])
        midpoint = np.stack([x, y], -1) - self.start + np.eye(2)[axis] * (side[:, None] - 0.5)
        half_edge = np.eye(2)[1 - axis] / 2
        return np.unique(np.stack([midpoint - half_edge, midpoint + half_edge], 1), axis=0)

    def move_point(self, position: Array, displacement: Array) -> Array:
        """Returns `position + displacement`, sliding along walls. Each axis moves at most one cell.

        Such a move crosses at most one cell border per axis. Borders are processed in order of
        intersection, each against the point's current cell. The point therefore only enters open
        neighbors, however close to a corner it passes.
        """
        cell = jnp.round(position)
        direction = jnp.where(displacement > 0, 1.0, -1.0)
        border = cell + direction / 2
        target = position + displacement
        intersects = (displacement != 0) & (direction * (target - border) >= 0)
        time = jnp.where(intersects, (border - position) / displacement, jnp.inf)

        axes = jnp.arange(2)
        side = (displacement > 0).astype(jnp.int32)
        first_axis = axes == jnp.argmin(time)
        blocked = jnp.zeros(2, bool)
        for axis_mask in (first_axis, ~first_axis):
            column, row = cell.astype(jnp.int32) + jnp.array(self.start)
            closed = jnp.asarray(self.closed)[column, row, axes, side]
            blocked |= axis_mask & intersects & closed
            cell += direction * (axis_mask & intersects & ~closed)

        result = jnp.where(blocked, border - direction * WALL_CLEARANCE, target)
        # Strictly inside the cell, so that rounding cannot put the point on a wall's far side.
        return jnp.clip(result, jnp.nextafter(cell - 0.5, cell), jnp.nextafter(cell + 0.5, cell))
