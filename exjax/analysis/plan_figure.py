"""Plots a planner's candidate plans, colored by their energy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from exjax.agents.planner.agent import Planner, PlannerCarry
from exjax.analysis import plots
from exjax.runs.loaded_run import LoadedRun
from exjax.utils.prng import make_key

PANEL_COUNT = 4


def plot_plans(loaded_run: LoadedRun, data: Any) -> Figure:
    """Plots the first two entries of plans from sampled dataset states. The selected one is red."""
    planner = loaded_run.agent
    assert isinstance(planner, Planner)

    @jax.jit
    def sample_candidates(state: Any, buffer: Any) -> Any:
        starts, goals = jnp.split(buffer.at(buffer.draw(make_key(0), 2 * PANEL_COUNT))[0].obs, 2)
        carries = jax.vmap(lambda goal: PlannerCarry.from_goal(goal, planner.plans.horizon, 0))(
            goals
        )
        keys = jax.random.split(make_key(1), PANEL_COUNT)
        return goals, jax.lax.map(lambda x: planner.select_plan(state, *x), (starts, keys, carries))

    goals, candidates = jax.device_get(sample_candidates(loaded_run.state, data.buffer))
    figure, axes = plots.create_panels(PANEL_COUNT)
    norm = Normalize(*np.percentile(candidates.energies, [2, 98]))
    for panel, goal, plans, _, energies, selected_index in zip(
        axes, goals, *candidates, strict=True
    ):
        points = plans[..., [0, min(1, plans.shape[-1] - 1)]]
        lines = LineCollection(list(points), array=energies, norm=norm, linewidths=1)
        panel.add_collection(lines)
        panel.plot(*points[selected_index].T, "r.-", markevery=[0], linewidth=1.5, markersize=10)
        if planner.scorer.needs_goal:
            panel.plot(*goal[:2], "r*", markersize=12)
        plots.draw_walls(panel, loaded_run.env)
        panel.set_aspect("equal" if loaded_run.env.wall_map else "auto")
    figure.colorbar(lines, ax=axes, label="energy", shrink=0.8)
    return figure
