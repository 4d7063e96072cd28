"""TLDR beside METRA, sparse HER and random actions, at equal steps in the two point mazes.

`tldr_table:ant` is TLDR in the ant's maze. `tldr_table:rewards` has RND, APT and Disagreement, each
as TLDR's score of novelty and alone.
"""

from typing import Any

import exjax
from exjax.runs.config.loading import select_variant, with_overrides

SEEDS = (0, 1, 2)
STEPS = {"pointmaze:large": 500_000, "pointmaze:ultra": 1_500_000}
NOVELTIES = ("rnd", "apt", "disagreement")


def make_explorer_config(reward: str) -> dict[str, Any]:
    """An explorer with no goals, which makes as many updates as TLDR."""
    tldr = exjax.load_config("tldr")
    budget = {key: tldr[key] for key in ("num_envs", "updates_per_step", "log_every")}
    return with_overrides(exjax.load_config("exdm_maze"), budget | {"reward.name": reward})


def make_tldr_config(**values: Any) -> dict[str, Any]:
    return with_overrides(exjax.load_config("tldr"), values)


def get_stages(variant: str = "points") -> dict[str, Any]:
    methods = {
        "tldr": make_tldr_config(),
        "metra": exjax.load_config("metra"),
        "sparse_her": make_tldr_config(goal_reward="sparse", waypoints={"landmark_count": 0}),
        "random": make_explorer_config("random"),
    }
    rewards = {name: make_explorer_config(name) for name in NOVELTIES}
    rewards |= {f"tldr_{name}": make_tldr_config(**{"reward.name": name}) for name in NOVELTIES}
    table = select_variant(
        variant,
        points={"methods": methods, "steps": STEPS, "seeds": SEEDS},
        ant={
            "methods": {"tldr": make_tldr_config()},
            "steps": {"antmaze:large": 2_400_000},
            "seeds": (0, 1),
        },
        rewards={"methods": rewards, "steps": {"pointmaze:large": 500_000}, "seeds": SEEDS},
    )
    runs = {
        f"{env.replace(':', '_')}-{name}": with_overrides(
            config, {"env": env, "steps": steps, "seeds": table.seeds, "label": name}
        )
        for env, steps in table.steps.items()
        for name, config in table.methods.items()
    }
    return {"reach": runs}
