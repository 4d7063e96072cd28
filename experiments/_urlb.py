"""The two stages that the URLB experiments share."""

from collections.abc import Iterable
from typing import Any

import exjax
from exjax.analysis.published_scores import DOMAINS
from exjax.runs.config.loading import with_overrides

SCRATCH = "scratch"
PRETRAINING_STEPS = 100_000  # A twentieth of the paper's.
#: Pre-training runs in each domain's first task, so its buffer holds that task's true rewards,
#: which URLB's protocol withholds.
PROTOCOL = {"pretraining_replay": False}
EVALUATION = {"eval_episodes": 5}  # As in the code of ExDM's authors.


def list_tasks(*domains: str) -> list[str]:
    return [f"{domain}_{task}" for domain in domains for task in DOMAINS[domain]]


ALL_TASKS = list_tasks("walker", "quadruped", "jaco", "hopper")


def make_stages(
    cells: Iterable[tuple[str, str]], seeds: int, **fine_tuning: Any
) -> dict[str, dict[str, Any]]:
    """Fine-tuning for each (method, task), and one pre-training for each method and domain."""
    pretrain, finetune = {}, {}
    for method, task in cells:
        values = PROTOCOL | EVALUATION | fine_tuning | {"env": f"dmc:{task}", "seeds": range(seeds)}
        if method != SCRATCH:
            domain = next(domain for domain in DOMAINS if task in list_tasks(domain))
            own = {"env": f"dmc:{list_tasks(domain)[0]}", "reward.name": method}
            pretrain[f"{domain}-{method}"] = _make_config(
                "exdm_urlb", own | {"seeds": range(seeds), "steps": PRETRAINING_STEPS}
            )
            values["pretrained"] = f"sweep:pretrain/{domain}-{method}"
        finetune[f"{task}-{method}"] = _make_config("finetune", values)
    return {"pretrain": pretrain, "finetune": finetune}


def _make_config(name: str, values: dict[str, Any]) -> dict[str, Any]:
    return with_overrides(exjax.load_config(name), values)
