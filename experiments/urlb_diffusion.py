"""The paper's fine-tuning of the diffusion policy, beside its baselines and the Gaussian policy.

All start from the same snapshots. It covers walker_walk. `urlb_diffusion:ablations` varies ExDM's
settings there, and `urlb_diffusion:all` covers the 16 tasks with 10 seeds.
"""

from typing import Any

import exjax
from exjax.experiments._urlb import ALL_TASKS, PROTOCOL, make_stages
from exjax.runs.config.loading import select_variant, with_overrides
from exjax.utils.registry import DIFFUSION_LEARNERS

METHODS: dict[str, Any] = {name: {"agent.name": name} for name in DIFFUSION_LEARNERS}
ABLATIONS: dict[str, Any] = {
    "exdm": {},
    "softmax": {"agent.backup": "softmax"},
    **{f"beta={beta}": {"agent.beta": beta} for beta in (0.1, 1.0)},
    **{f"sampler_steps={steps}": {"agent.sampler_steps": steps} for steps in (3, 5, 15)},
}


def get_stages(variant: str = "walk") -> dict[str, Any]:
    size = select_variant(
        variant,
        walk={"tasks": ["walker_walk"], "seeds": 3},
        ablations={"tasks": ["walker_walk"], "seeds": 3},
        all={"tasks": ALL_TASKS, "seeds": 10},
    )
    stages = make_stages([("exdm", task) for task in size.tasks], size.seeds)
    base, runs = exjax.load_config("finetune_diffusion"), {}
    for task, gaussian in zip(size.tasks, stages["finetune"].values(), strict=True):
        start = {key: gaussian[key] for key in ("env", "seeds", "pretrained", *PROTOCOL)}
        for name, values in (ABLATIONS if variant == "ablations" else METHODS).items():
            runs[f"{task}-{name}"] = with_overrides(base, start | values)
    return stages | {"diffusion": runs}
