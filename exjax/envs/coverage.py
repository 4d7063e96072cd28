"""State coverage: the fraction of reachable bins that have been visited."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.errors import InputError
from exjax.types import Array

MAX_BINS = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class CoverageGrid:
    corner: tuple[float, float]  # The lowest x and y.
    size: float | tuple[float, float]  # The side of a square bin, or the (x, y) sides.
    reachable: np.ndarray  # [x, y], bool
    has_coverage: bool = True  # False in an unbounded arena, where the grid's size is arbitrary.
    #: The observation indices of x and any y, if settings chose them. Such a grid does not count
    #: positions outside its extent.
    indices: tuple[int, ...] = ()

    @classmethod
    def from_cells(
        cls, cells: np.ndarray, corner: tuple[float, float], size: float
    ) -> CoverageGrid:
        """Returns bins over the unit `cells`. A bin is reachable if it overlaps a true cell."""
        if cells.size > MAX_BINS * size**2:
            raise InputError(f"bin_size={size} gives more than the limit of {MAX_BINS:,} bins")

        def compute_overlap(length: int) -> np.ndarray:
            low = np.arange(0, length - 1e-9, size)[:, None]
            cell = np.arange(length)
            return ((low < cell + 1 - 1e-9) & (low + size > cell + 1e-9)).astype(np.float32)

        return cls(
            corner,
            size,
            compute_overlap(cells.shape[0]) @ cells @ compute_overlap(cells.shape[1]).T > 0,
        )

    @classmethod
    def from_bounds(cls, bounds: tuple[int, int], size: float) -> CoverageGrid:
        """Returns an open grid over ±`bounds`. Positions outside it count in the edge bins."""
        x, y = bounds
        bins = cls.from_cells(np.ones((2 * x, max(2 * y, 1)), bool), (-x, -y), size)
        return dataclasses.replace(bins, has_coverage=False)

    @classmethod
    def from_ranges(
        cls,
        indices: Sequence[int],
        low: Sequence[float],
        high: Sequence[float],
        bin_counts: Sequence[int],
    ) -> CoverageGrid:
        """Returns a grid over one or two observation entries. With one, y has a single bin at 0."""
        if len(indices) == 1:
            low, high, bin_counts = [*low, -0.5], [*high, 0.5], [*bin_counts, 1]
        width, height = (np.subtract(high, low) / bin_counts).tolist()
        reachable = np.ones(bin_counts, bool)
        return cls((low[0], low[1]), (width, height), reachable, indices=tuple(indices))

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """(x_min, x_max, y_min, y_max)."""
        (x, y), (columns, rows) = self.corner, self.reachable.shape
        width, height = np.broadcast_to(self.size, 2).tolist()
        return x, x + columns * width, y, y + rows * height

    def get_visited_extent(self, visits: np.ndarray) -> tuple[float, float, float, float]:
        """Returns the extent of the visited bins, or of all bins if none was visited."""
        if not visits.any():
            return self.extent
        visited = np.argwhere(visits)
        low, high = np.array([visited.min(0), visited.max(0) + 1]) * self.size + self.corner
        return low[0], high[0], low[1], high[1]

    def count(self, visits: Array, positions: Array, counted: Array) -> Array:
        """Returns `visits` plus the [N, 2] `positions` for which `counted` is true."""
        if self.indices:
            # Inclusive and in float32, since an environment may clip an entry to its bound.
            low, high = np.reshape(np.float32(self.extent), (2, 2)).T
            counted = counted & ((positions >= low) & (positions <= high)).all(-1)
        index = jnp.floor((positions - jnp.array(self.corner)) / np.float32(self.size))
        index = jnp.clip(index.astype(jnp.int32), 0, jnp.array(visits.shape) - 1)
        return visits.at[index[:, 0], index[:, 1]].add(counted.astype(visits.dtype))

    def coverage(self, visits: np.ndarray) -> float:
        return float(np.mean(visits[self.reachable] > 0))

    def scores(self, visits: Array | np.ndarray) -> dict[str, Any]:
        """Returns `bins` and, if `has_coverage`, `coverage`, as scalar arrays. It is traceable."""
        visited_count = ((visits > 0) & self.reachable).sum()
        if not self.has_coverage:
            return {"bins": visited_count}
        return {"coverage": visited_count / int(self.reachable.sum()), "bins": visited_count}
