"""Pre-training without rewards on a domain of URLB. `finetune` starts from its snapshots."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant

TASK = {"env": "dmc:walker_stand", "seeds": (0,), "log_every": 10_000}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {
    "steps": 2_000_000,
    "snapshots": (100_000, 500_000, 1_000_000, 2_000_000),
    "num_envs": 1,
    "updates_per_step": 1,
    "batch_size": 256,
    "inputs": {"standardize": False},
    "agent": {"name": "ddpg"},
    "reward": {"name": "exdm", "exdm": {"draws": 50}},
}

SCORE_NET = {
    "width": 128,
    "blocks": 2,
    "hidden": 0,
    "time_width": 0,
    "activation": "relu",
    "dropout": 0.0,
    "prediction_type": "noise",
}

TUNED = {
    "steps": 300_000,
    "snapshots": (100_000, 300_000),
    "num_envs": 10,
    "updates_per_step": 0.1,
    "batch_size": 256,
    "discount": 0.98,
    "finished_only": False,
    "inputs": {"wrap_angles": True, "standardize": True},
    "agent": {
        "name": "ddpg",
        "actor_width": 256,
        "critic_width": 256,
        "critic_heads": 1,
        "critic_norm": True,
        "actor_every": 2,
        "learning_rate": 5e-4,
        "target_rate": 0.02,
        "ddpg": {"noise": 0.3, "action_penalty": 0.01},
    },
    "reward": {
        "name": "exdm",
        # Each method takes those of the shared settings that it has, and then its own section.
        "shared": {
            "reward_state": "next_obs",
            "scaling": "standardize",
            "scaling_rate": 0.01,
            "scale": 0.5,
            "width": 128,
            "features": 64,
            "learning_rate": 1e-3,
        },
        "cic": {"skill_size": 16},
        "cesd": {"trunk_width": 256, "head_width": 32},
        "peac": {"width": 64},
        "exdm": {
            "state_net": SCORE_NET,
            "noising": {"t_min": 0.015, "t_max": 0.3, "spacing": "log"},
            "draws": 4,
            "antithetic_sampling": True,
            "reward_transform": "log",
            "action_net": SCORE_NET | {"blocks": 3, "prediction_type": "velocity"},
        },
    },
}


GPU = {
    "steps": 2_048_000,
    "snapshots": (512_000, 2_048_000),
    "log_every": 128_000,
    "num_envs": 512,
    "updates_per_step": 1 / 64,
    "warmup": 10_240,
    "batch_size": 1024,
    "precision": "high",
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(variant, tuned=TASK | TUNED, gpu=TASK | TUNED | GPU, paper=TASK | PAPER)
