"""Exploring a maze without rewards. `docs/exdm.md` has the ablations of the tuned settings."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant

TASK = {"env": "maze:square_large", "seeds": (0,), "steps": 100_000}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {
    "num_envs": 1,
    "updates_per_step": 5,
    "inputs": {"standardize": False},
    "agent": {"name": "ddpg"},
    "reward": {"name": "exdm"},
}

TUNED = {
    "num_envs": 10,
    "updates_per_step": 0.3,
    "warmup": 500,
    "batch_size": 128,
    "n_step": 2,
    "discount": 0.9,
    "recency": 3.0,
    "finished_only": False,
    "inputs": {"standardize": True, "frequencies": 32},
    "agent": {
        "name": "ddpg",
        "actor_width": 64,
        "critic_width": 128,
        "critic_heads": 1,
        "learning_rate": 1e-3,
        "target_rate": 0.15,
        "ddpg": {"noise": 0.5, "action_penalty": 0.3},
    },
    "reward": {
        "name": "exdm",
        # Each method takes those of the shared settings that it has, and then its own section.
        "shared": {
            "reward_state": "next_obs",
            "scaling": "standardize",
            "scaling_rate": 0.01,
            "width": 64,
            "features": 32,
            "learning_rate": 1e-3,
        },
        "smm": {"vae_width": 64, "code_size": 16},
        "cic": {"skill_size": 16},
        "cesd": {"neighbours": 4, "trunk_width": 128, "head_width": 16},
        "exdm": {
            "learning_rate": 2e-3,
            "state_net": {
                "width": 64,
                "blocks": 2,
                "hidden": 0,
                "time_width": 0,
                "frequencies": 16,
                "activation": "relu",
                "dropout": 0.0,
                "prediction_type": "noise",
            },
            "noising": {"t_min": 0.009, "t_max": 0.4, "spacing": "log"},
            "draws": 8,
            "antithetic_sampling": True,
            "ema_rate": 0.05,
            "reward_transform": "exponential",
            "action_score": False,
        },
    },
}


GPU = {"num_envs": 50, "updates_per_step": 0.2, "batch_size": 512, "precision": "high"}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(variant, tuned=TASK | TUNED, gpu=TASK | TUNED | GPU, paper=TASK | PAPER)
