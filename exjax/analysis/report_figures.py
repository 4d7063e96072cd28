"""The figures of a report."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from exjax.analysis import plots
from exjax.analysis.comparison import MetricComparison
from exjax.analysis.results import RunResult
from exjax.analysis.statistics import STATISTICS
from exjax.analysis.tables import replace_unprintable
from exjax.envs.base import Env
from exjax.envs.registry import make_env
from exjax.errors import format_error
from exjax.runs.loaded_run import load_visit_counts

#: The environment families that can be constructed without importing a module that the run names.
BUILT_IN_FAMILIES = ("maze", "pointmaze", "antmaze", "d4rl", "dmc", "gym", "mujoco", "brax")


def plot_figures(comparison: MetricComparison) -> Iterator[tuple[str, Figure]]:
    if any(_collect_curve_values(cell, comparison.metric)[0] for cell in comparison.cells.values()):
        cells = comparison.cells.items()
        panels = [
            (comparison.metric, task, {method: cell for (method, t), cell in cells if t == task})
            for task in comparison.tasks
        ]
        yield f"{comparison.metric}_curves", _plot_curves(comparison.methods, panels)
    if comparison.aggregates:
        yield f"{comparison.metric}_intervals", _plot_intervals(comparison)


def draw_visit_maps(results: Sequence[RunResult], notes: list[str]) -> dict[str, Figure]:
    """Returns, per task, a heat map of each method's lowest seed. Adds omissions to `notes`."""
    maps: dict[str, dict[str, tuple[str, Env, np.ndarray]]] = collections.defaultdict(dict)
    for result in results:
        seed = min(result.scores)
        has_visits = bool({"coverage", "bins"} & result.scores[seed].keys())
        if not has_visits or result.method in maps.get(result.task, ()):
            continue
        prefix = f"{result.directory.path}: no heat map"
        coverage = result.config.get("coverage")
        has_ranges = isinstance(coverage, dict) and None not in map(coverage.get, ("low", "high"))
        if not (has_ranges or _is_built_in(result.config["env"])):
            notes.append(f"{prefix}, since env={result.config['env']} would execute user code")
            continue
        try:
            # A run may be copied without its checkpoints.
            if result.directory.get_checkpoints(seed).get_latest_step():
                range_env = _create_range_env(result.config["coverage"]) if has_ranges else None
                env, visits = load_visit_counts(result.directory, seed, range_env)
                maps[result.task][result.method] = replace_unprintable(result.method), env, visits
        except Exception as error:  # A damaged config or checkpoint can raise any type.
            notes.append(f"{prefix}: {format_error(error)}")

    visit_figures = {}
    for number, task in enumerate(sorted(maps), start=1):
        figure = visit_figures[f"visits_{number}"] = plots.plot_visits([*maps[task].values()])
        figure.suptitle(replace_unprintable(task), parse_math=False)
    return visit_figures


def draw_training_curves(results: Sequence[RunResult]) -> dict[str, Figure]:
    """Returns, per task without coverage, a figure of its losses and training returns."""
    cells: dict[str, dict[str, list[RunResult]]] = collections.defaultdict(dict)
    for result in results:
        if not any({"coverage", "bins"} & row.keys() for row in result.rows):
            cells[result.task].setdefault(result.method, []).append(result)
    figures: dict[str, Figure] = {}
    for task, methods in sorted(cells.items()):
        rows = [row for cell in methods.values() for result in cell for row in result.rows]
        metrics = plots.list_loss_names(rows)
        metrics += ["train_return"] * any("train_return" in row for row in rows)
        panels = [(metric, "", methods) for metric in metrics]
        if panels:
            figure = figures[f"losses_{len(figures) + 1}"] = _plot_curves([*methods], panels)
            figure.suptitle(replace_unprintable(task), parse_math=False)
    return figures


def _create_range_env(coverage: dict[str, Any]) -> Env:
    """Builds the bins from the `coverage.*` settings alone, so the run's `env` is not needed."""
    obs_size = np.max(coverage["indices"]) + 1
    return make_env(f"none:{obs_size}x1", coverage=coverage | {"goal_tolerance": None})


def _is_built_in(env_name: str) -> bool:
    family, _, name = env_name.partition(":")
    if family == "pixels":
        return ":" not in name or _is_built_in(name)
    return family in BUILT_IN_FAMILIES or (family == "gymnasium" and ":" not in name)


def _plot_curves(
    methods: Sequence[str], panels: Sequence[tuple[str, str, dict[str, list[RunResult]]]]
) -> Figure:
    """Plots the mean over seeds, with a band of one standard deviation.

    Each panel is (metric, title, results by method).
    """
    figure, axes = plots.create_panels(len(panels), size=4.2)
    figure.set_figwidth(figure.get_figwidth() + 1.5)
    colors = matplotlib.color_sequences["tab10"]
    styles: dict[str, dict[str, Any]] = {
        method: {"color": colors[index % 10], "linestyle": ("-", "--", ":")[index // 10 % 3]}
        for index, method in enumerate(methods)
    }
    for panel, (metric, title, cells) in zip(axes, panels, strict=True):
        for method, cell in cells.items():
            steps, values = _collect_curve_values(cell, metric)
            if steps:
                mean, deviation, style = values.mean(1), values.std(1), styles[method]
                panel.plot(steps, mean, marker="o" if len(steps) == 1 else "", **style)
                panel.fill_between(
                    steps, mean - deviation, mean + deviation, color=style["color"], alpha=0.12
                )
        panel.set_title(replace_unprintable(title), parse_math=False)
        plots.set_curve_labels(panel, metric)
    handles = [Line2D([], [], **style) for style in styles.values()]
    legend = figure.legend(
        handles, ["method"] * len(handles), loc="outside right center", fontsize=8
    )
    for text, method in zip(legend.get_texts(), styles, strict=True):
        text.set(text=replace_unprintable(method), parse_math=False)
    return figure


def _collect_curve_values(cell: list[RunResult], metric: str) -> tuple[list[int], np.ndarray]:
    """Returns the steps that every seed logged, and the values as [step, seed]."""
    values = collections.defaultdict(list)
    for result in cell:
        for row in result.rows:
            if metric in row and row["seed"] in result.scores:
                values[int(row["step"])].append(row[metric])
    seed_count = sum(len(result.scores) for result in cell if result.rows)
    steps = sorted(step for step in values if len(values[step]) == seed_count)
    return steps, np.reshape([values[step] for step in steps], (len(steps), seed_count))


def _plot_intervals(comparison: MetricComparison) -> Figure:
    ranked = sorted(comparison.aggregates.items(), key=lambda item: item[1]["IQM"].value)
    figure = Figure(figsize=(12, 1 + 0.3 * len(ranked)), layout="constrained")
    axes = figure.subplots(1, len(STATISTICS), sharey=True)
    for panel, name in zip(axes, STATISTICS, strict=True):
        for row, (_, estimates) in enumerate(ranked):
            value, low, high = estimates[name]
            if low is not None and high is not None:
                panel.barh(row, high - low, left=low, height=0.6, color="C0", alpha=0.6)
            panel.plot(value, row, "k|", markersize=12)
        panel.set_title(name)
        panel.use_sticky_edges = False
        panel.grid(alpha=0.3)
    axes[0].set_yticks(
        range(len(ranked)), [replace_unprintable(name) for name, _ in ranked], parse_math=False
    )
    return figure
