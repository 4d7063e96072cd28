"""Fine-tuning the Gaussian policy on a task, from the run in `pretrained` or from scratch.

The learner, its sizes, the inputs and the skills come from that run. `scratch` has defaults.
"""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant

TASK = {
    "method": "finetune",
    "env": "dmc:walker_run",
    "pretrained": None,
    "seeds": (0,),
    "steps": 100_000,
    "capacity": 100_000,
    "log_every": 10_000,
    "eval_every": 10_000,
    "batch_size": 256,
}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {
    "num_envs": 1,
    "updates_per_step": 0.5,
    "eval_episodes": 5,
    "agent": {},
    "scratch": {"reward": {"name": "random"}, "agent": {"name": "ddpg"}},
}

TUNED = {
    "pretraining_replay": True,
    "num_envs": 10,
    "updates_per_step": 0.3,
    "batch_size": 128,
    "n_step": 3,
    "discount": 0.975,
    "recency": 2.0,
    "finished_only": False,
    "task_reward": {"scaling": "standardize", "rate": 0.001},
    "warmup_actions": "policy",
    "agent": {
        "actor_every": 2,
        "learning_rate": 1.5e-3,
        "target_rate": 0.05,
        "shared": {"critic_optimizer": "soap"},
        "ddpg": {
            "noise": 0.4,
            "action_penalty": 0.01,
            "annealing": {"updates": 28_800, "final_factor": 0.2},
        },
    },
    "scratch": {
        "reward": {"name": "random"},
        "inputs": {"wrap_angles": True, "standardize": True, "scale_invariant": True},
        "agent": {
            "name": "ddpg",
            "actor_width": 256,
            "critic_width": 256,
            "critic_heads": 1,
            "critic_norm": True,
        },
    },
}


# URLB's 100,000 steps would not finish one episode in each of so many environments.
GPU = {
    "steps": 512_000,
    "capacity": 512_000,
    "log_every": 128_000,
    "eval_every": 0,
    "num_envs": 256,
    "updates_per_step": 1 / 16,
    "batch_size": 1024,
    "precision": "high",
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(variant, tuned=TASK | TUNED, gpu=TASK | TUNED | GPU, paper=TASK | PAPER)
