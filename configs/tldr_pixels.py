"""TLDR from 64×64 frames: Quadruped, or with `kitchen` and `paper_kitchen`, Franka Kitchen."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import convert_to_dict, load_config, select_variant
from exjax.runs.config.validation import merge_configs

# Overrides of `tldr:paper`. An epoch is 8 episodes.
PAPER = {
    "env": "pixels:quadruped",
    "steps": 2_880_000,
    "log_every": 40_000,
    "eval_every": 200_000,
    "capacity": 300_000,
    "updates_per_step": 1 / 8,
    "warmup": 1600,
    "batch_size": 256,
    "goal_candidate_count": 256,
    "novelty_reference_count": 256,
    "inputs": {"use_env_statistics": False},
}
PAPER_KITCHEN = {
    "env": "pixels:kitchen",
    "steps": 1_100_000,
    "log_every": 10_000,
    "eval_every": 100_000,
    "capacity": 100_000,
    "updates_per_step": 1 / 4,
    "warmup": 400,
    "goal_agent": {"learns_temperature": False},
}

LEARNER = {
    "actor_width": 128,
    "critic_width": 128,
    "critic_heads": 1,
    "actor_every": 2,
    "learning_rate": 3e-4,
    "temperature": 0.1,
}
# Overrides of `PAPER`: minutes on a CPU, which is enough to learn a distance and not to walk.
TUNED = {
    "steps": 16_000,
    "log_every": 1600,
    "eval_every": 0,
    "capacity": 50_000,
    "warmup": 8000,
    "batch_size": 32,
    "goal_candidate_count": 128,
    "novelty_reference_count": 128,
    "cnn": {"channels": (16, 32, 32), "kernels": (4, 4, 3), "strides": (4, 2, 2)},
    "encoder": {
        "width": 128,
        "output_scale": 3.0,
        "learning_rate": 1e-3,
        "horizon": 0.0,
        "softplus_scale": 20.0,
        "initial_lagrange_multiplier": 10.0,
        "multiplier_learning_rate": 1e-3,
    },
    "agent": LEARNER,
    "goal_agent": LEARNER,
}


def get_config(variant: str = "tuned") -> ConfigDict:
    paper = merge_configs(convert_to_dict(load_config("tldr:paper")), PAPER)
    tuned = merge_configs(paper, TUNED)
    return select_variant(
        variant,
        tuned=tuned,
        kitchen=tuned | {"env": "pixels:kitchen"},
        paper=paper,
        paper_kitchen=merge_configs(paper, PAPER_KITCHEN),
    )
