"""Plotting functions for runs and reports. They use no global Matplotlib state."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from exjax.envs.base import Env
from exjax.utils.file_io import create_output

Extent = tuple[float, float, float, float]


def create_panels(count: int, columns: int = 4, size: float = 3.2) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(size * columns + 1, size * rows + 0.3), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def draw_walls(axes: Axes, env: Env) -> None:
    """Draws any walls, and sets up `axes` for the coordinates of `env.position`."""
    indices = env.bins.indices if env.bins else ()
    wall_map = env.wall_map if indices in ((), (0, 1)) else None
    segments = list(wall_map.segments) if wall_map else []
    axes.add_collection(LineCollection(segments, colors="black", clip_on=bool(indices)))
    if not (env.bins and indices):
        axes.set_aspect("equal")
        axes.axis("off" if wall_map else "on")  # Without walls, only the axes show the scale.
        return
    # The entries may have different units, so it is the bins that are square, up to a limit.
    column_count, row_count = env.bins.reachable.shape
    axes.set(aspect="auto", box_aspect=np.clip(row_count / column_count, 0.25, 2))
    axes.axis(env.bins.extent)
    axes.set_xlabel(f"observation[{indices[0]}]")
    if len(indices) == 2:
        axes.set_ylabel(f"observation[{indices[1]}]")
    else:
        axes.set_yticks([])


def compute_plot_extent(env: Env, visits: np.ndarray) -> Extent:
    """Returns the extent of the whole maze or `coverage.*` range, or else of the visited area."""
    assert env.bins is not None
    is_bounded = env.wall_map or env.bins.indices
    return env.bins.extent if is_bounded else env.bins.get_visited_extent(visits)


def draw_over_maze(
    axes: Axes, env: Env, grid: np.ndarray, extent: Extent, title: str, norm: Normalize
) -> Any:
    """Draws [x, y] values under the walls. NaN, and zero on a log scale, stay blank."""
    image = axes.imshow(grid.T, origin="lower", extent=extent, norm=norm, interpolation="nearest")
    draw_walls(axes, env)
    axes.set_title(title, fontsize=10, parse_math=False)
    return image


def plot_visits(maps: Sequence[tuple[str, Env, np.ndarray]], columns: int = 4) -> Figure:
    """Returns a heat map for each (title, environment, visits), with a shared color scale."""
    figure, axes = create_panels(len(maps), columns)
    norm = LogNorm(1, max(2, *(visits.max() for _, _, visits in maps)))
    for panel, (title, env, visits) in zip(axes, maps, strict=True):
        assert env.bins is not None
        template = "{coverage:.3f} ({bins:,} bins)" if env.bins.has_coverage else "{bins:,} bins"
        title = f"{title}: {template.format_map(env.bins.scores(visits))}"
        image = draw_over_maze(panel, env, visits, env.bins.extent, title, norm)
        panel.axis(compute_plot_extent(env, visits))
    figure.colorbar(image, ax=axes, label="visits", shrink=min(0.8, 2.4 / figure.get_figheight()))
    return figure


def set_curve_labels(axes: Axes, metric: str) -> None:
    axes.set_xlabel("steps")
    axes.set_ylabel(metric.replace("_", " "), parse_math=False)
    axes.grid(alpha=0.3)
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    if metric == "coverage":
        axes.set_ylim(0, 1)
    if metric == "success_rate":
        axes.set_ylim(-0.02, 1.02)  # A curve at 0 or 1 stays visible.


def list_loss_names(rows: Iterable[Mapping[str, float]]) -> list[str]:
    return sorted({name for row in rows for name in row if name.split("_")[-1] == "loss"})


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    with create_output(path) as temporary_path:
        temporary_path.write_bytes(render_png(figure))
