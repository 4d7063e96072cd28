"""The figures in a run directory."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from exjax.agents.base import Agent, GoalReacher
from exjax.agents.planner.agent import Planner
from exjax.analysis import plots
from exjax.analysis.plan_figure import plot_plans
from exjax.data.buffer import Buffer, Transition
from exjax.envs.base import Env
from exjax.runs import datasets
from exjax.runs.loaded_run import LoadedRun
from exjax.runs.run import Run
from exjax.runs.storage.metrics_logger import Row, extract_curves
from exjax.training.evaluation import is_goal_evaluated, run_evaluation_episodes
from exjax.types import Array
from exjax.utils.prng import make_key

MAX_PANELS = 8
HEATMAP_POINT_COUNT = 2**15
PIXEL_HEATMAP_POINT_COUNT = 2**11
HEATMAP_BIN_COUNT = 50


def draw_figures(run: Run) -> None:
    """Writes the curves of all finished seeds, and heat maps of the first `MAX_PANELS`."""
    if not (seeds := run.finished):
        return
    env, rows = run.experiment.env, run.directory.read_rows()
    visit_metric = "coverage" if env.bins and env.bins.has_coverage else "bins"
    figures = {
        metric: _plot_curves(rows, seeds, [metric])
        for metric in (visit_metric, "return", "success_rate", "goals_reached", "goal_distance")
        if any(metric in row for row in rows)
    }
    # The visits of an environment with no bins of its own say little about training.
    if visit_metric not in figures or (env.bins and env.bins.indices):
        if loss_names := plots.list_loss_names(rows):
            figures["losses"] = _plot_curves(rows, seeds, loss_names)
        if any("train_return" in row for row in rows):
            figures["train_return"] = _plot_curves(rows, seeds, ["train_return"])
    if isinstance(run.experiment.agent, Planner):
        seed_data = run.data.get(seeds[0]) or datasets.load_seed_dataset(
            run.experiment, seeds[0], {}
        )
        figures["plans"] = plot_plans(
            LoadedRun(run.directory, run.experiment, seeds[0]), seed_data.dataset
        )
    if env.bins and not run.offline:
        visits, maps, paths = [], {}, {}
        run_episodes = jax.jit(functools.partial(run_evaluation_episodes, env, count=1))
        for seed in seeds[:MAX_PANELS]:
            loaded_run = LoadedRun(run.directory, run.experiment, seed)
            visits.append((f"seed {seed}", env, np.asarray(loaded_run.visits)))
            extent = plots.compute_plot_extent(env, visits[-1][2])
            maps[seed] = {
                name: (grid, extent) for name, grid in _compute_heatmaps(loaded_run, extent).items()
            }
            if is_goal_evaluated(env, loaded_run.agent):
                paths[seed] = jax.device_get(
                    run_episodes(loaded_run.agent, loaded_run.state, loaded_run.key)
                )
        figures["visits"] = plots.plot_visits(visits)
        if paths:
            figures["paths"] = _plot_paths(env, paths)
        for name in maps[seeds[0]]:
            figures[name] = _plot_heatmaps(env, name, {seed: maps[seed][name] for seed in maps})
    for name, figure in figures.items():
        plots.save_figure(figure, run.directory.figures / f"{name}.png")


def _plot_curves(rows: list[Row], seeds: Sequence[int], metrics: Sequence[str]) -> Figure:
    figure, axes = plots.create_panels(len(metrics), columns=3, size=4)
    for panel, metric in zip(axes, metrics, strict=True):
        curves = extract_curves(rows, metric)
        for seed in seeds:
            curve = curves[seed]
            marker = "o" * (len(curve) < 20)
            panel.plot([*curve], [*curve.values()], marker=marker, label=f"seed {seed}")
        plots.set_curve_labels(panel, metric)
    if len(seeds) <= MAX_PANELS:
        axes[0].legend()
    return figure


def _plot_paths(env: Env, paths: dict[int, Transition]) -> Figure:
    """Plots one episode per goal, and the goal as a star of the same color."""
    figure, axes = plots.create_panels(len(paths))
    for panel, (seed, transitions) in zip(axes, paths.items(), strict=True):
        positions = np.where(
            transitions.valid[..., None], env.position(transitions.next_obs), np.nan
        )
        for episode, goal in enumerate(env.position(transitions.episode_extras["goal"][0])):
            (line,) = panel.plot(*positions[:, episode].T, linewidth=1)
            panel.plot(*goal, "*", color=line.get_color(), markersize=9)
        plots.draw_walls(panel, env)
        panel.set_title(f"seed {seed}")
    return figure


def _plot_heatmaps(
    env: Env, name: str, grids: dict[int, tuple[np.ndarray, plots.Extent]]
) -> Figure:
    figure, axes = plots.create_panels(len(grids))
    norm = Normalize(*np.nanpercentile(np.hstack([g.ravel() for g, _ in grids.values()]), [1, 99]))
    for panel, (seed, (grid, extent)) in zip(axes, grids.items(), strict=True):
        image = plots.draw_over_maze(panel, env, grid, extent, f"seed {seed}", norm)
    figure.colorbar(image, ax=axes, label=name.replace("_", " "), shrink=0.8)
    return figure


def _compute_heatmaps(loaded_run: LoadedRun, extent: plots.Extent) -> dict[str, np.ndarray]:
    """Returns the mean of each heat map quantity in coarse bins, over sampled replay steps."""
    start = jax.jit(loaded_run.env.reset)(make_key(0))[1] if loaded_run.env.goal_set else None
    point_count = PIXEL_HEATMAP_POINT_COUNT if loaded_run.env.spec.pixels else HEATMAP_POINT_COUNT
    sample_values = functools.partial(
        _sample_heatmap_values,
        loaded_run.agent,
        loaded_run.state,
        loaded_run.buffer,
        start,
        point_count,
    )
    batches = [jax.device_get(sample_values(0))]
    batch_size = max((len(values) for _, values in batches[0].values()), default=point_count)
    batches += [
        jax.device_get(sample_values(i))
        for i in range(1, min(point_count, loaded_run.step) // batch_size)
    ]

    bounds = np.reshape(extent, (2, 2))
    bin_counts = np.ceil(
        HEATMAP_BIN_COUNT * np.ptp(bounds, axis=1) / np.ptp(bounds, axis=1).max()
    ).astype(int)
    if (bins := loaded_run.env.bins) and bins.indices:
        bin_counts = np.minimum(bins.reachable.shape, HEATMAP_BIN_COUNT)
    grids = {}
    for name, (obs, values) in jax.tree.map(lambda *xs: np.concatenate(xs), *batches).items():
        positions = np.asarray(loaded_run.env.position(obs))
        total, count = (
            np.histogramdd(positions, bin_counts, bounds.tolist(), weights=w)[0]
            for w in (values, None)
        )
        grids[name] = total / np.where(count > 0, count, np.nan)
    return grids


@functools.partial(jax.jit, static_argnames="point_count")
def _sample_heatmap_values(
    agent: Agent, state: Any, buffer: Buffer, start: Array | None, point_count: int, index: int
) -> dict[str, tuple[Array, Array]]:
    sample_key, map_key = jax.random.split(make_key(index))
    maps = agent.compute_heatmap_values(state, agent.sample(buffer, sample_key), map_key)
    if not isinstance(agent, GoalReacher) or start is None:
        return maps
    obs = buffer.at(buffer.draw(sample_key, point_count))[0].obs
    return maps | {"steps_from_start": (obs, agent.distance(state, start, obs))}
