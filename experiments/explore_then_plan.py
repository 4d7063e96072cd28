"""ExDM explores a maze, and a planner then reaches any goal from that data alone.

`explore_then_plan:random` adds the same on the data of random actions.
"""

from typing import Any

import exjax
from exjax.runs.config.loading import select_variant, with_overrides

SEEDS = (0, 1, 2)


def get_stages(variant: str = "exdm") -> dict[str, Any]:
    explorers = select_variant(variant, exdm={"of": ["exdm"]}, random={"of": ["exdm", "random"]}).of
    planner = exjax.load_config("goal_planner")
    return {
        "explore": exjax.grid("exdm_maze", {"reward.name": explorers}, seeds=SEEDS),
        "plan": {
            name: with_overrides(
                planner,
                {"dataset": f"sweep:explore/{name}", "seeds": SEEDS, "label": f"plan_on_{name}"},
            )
            for name in explorers
        },
    }
