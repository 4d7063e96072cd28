"""An environment's wall geometry, for figures and metrics."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from exjax.types import Array


class ShortestPathDistances(NamedTuple):
    positions: np.ndarray  # [landmark, (x, y)]
    path_lengths: np.ndarray  # [landmark, landmark], in cells.


@dataclasses.dataclass(frozen=True, eq=False)
class WallMap:
    """All coordinates are those of `Env.position`."""

    #: [wall, endpoint, (x, y)]: the line segments that figures draw.
    segments: np.ndarray
    #: Returns positions with their shortest path lengths, for the metric `distance_correlation`.
    get_shortest_paths: Callable[[], ShortestPathDistances] | None = None
    #: Returns whether the line from one (x, y) to another intersects a wall, for the metric
    #: `plans_through_walls`.
    crosses_wall: Callable[[Array, Array], Array] | None = None
