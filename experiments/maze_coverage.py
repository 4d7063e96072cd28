"""ExDM's row of the paper's Table 1: the seven mazes, five seeds each."""

from typing import Any

import exjax
from exjax.envs.maze.layouts import MAZES


def get_stages() -> dict[str, Any]:
    axes = {"env": [f"maze:{name}" for name in MAZES], "reward.name": ["exdm"]}
    return {"explore": exjax.grid("exdm_maze", axes, seeds=range(5))}
