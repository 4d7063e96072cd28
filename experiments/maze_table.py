"""The paper's Table 1 on the tuned backbone, with equal updates for every method.

It covers the two mazes that tell methods apart. `maze_table:all` covers all seven, with 10 seeds.
"""

from typing import Any

import exjax
from exjax.envs.maze.layouts import MAZES
from exjax.runs.config.loading import select_variant
from exjax.utils.registry import REWARDS

METHODS = [name for name in REWARDS if name != "peac"]  # PEAC needs several bodies.


def get_stages(variant: str = "hardest") -> dict[str, Any]:
    size = select_variant(
        variant,
        hardest={"mazes": ["square_large", "square_bottleneck"], "seeds": 3},
        all={"mazes": list(MAZES), "seeds": 10},
    )
    axes = {"env": [f"maze:{name}" for name in size.mazes], "reward.name": METHODS}
    return {"explore": exjax.grid("exdm_maze", axes, seeds=range(size.seeds))}
