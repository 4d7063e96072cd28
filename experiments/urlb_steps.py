"""The paper's ablation of pre-training's length: fine-tuning from each snapshot of one run.

It covers quadruped_walk. `urlb_steps:all` covers the 16 tasks up to 2M steps, with 10 seeds.
"""

from typing import Any

from exjax.experiments._urlb import ALL_TASKS, make_stages
from exjax.runs.config.loading import select_variant


def get_stages(variant: str = "quadruped") -> dict[str, Any]:
    size = select_variant(
        variant,
        quadruped={"tasks": ["quadruped_walk"], "steps": (100_000, 300_000), "seeds": 3},
        all={
            "tasks": ALL_TASKS,
            "steps": (100_000, 500_000, 1_000_000, 2_000_000),
            "seeds": 10,
        },
    )
    stages = make_stages([("exdm", task) for task in size.tasks], size.seeds)
    longest = {"steps": size.steps[-1], "snapshots": size.steps[:-1]}
    return {
        "pretrain": {name: run | longest for name, run in stages["pretrain"].items()},
        "finetune": {
            f"{name}-{step}": run | {"pretrained_step": step}
            for name, run in stages["finetune"].items()
            for step in size.steps
        },
    }
