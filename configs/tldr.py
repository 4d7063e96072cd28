"""Reaching goals without rewards. `docs/tldr.md` has the ablations of the tuned settings."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant

METHOD = {"method": "tldr", "seeds": (0,), "num_envs": 8, "warmup_actions": "policy"}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {
    "env": "antmaze:large",
    "steps": 42_600_000,
    "log_every": 240_000,
    "eval_every": 2_400_000,
    "eval_episodes": 1,
    "updates_per_step": 1 / 32,
    "warmup": 2400,
    "inputs": {"use_env_statistics": True},
    "agent": {"name": "sac"},
    "goal_agent": {"name": "sac"},
    "reward": {"name": "tldr", "shared": {"reward_state": "next_obs"}},
}

LEARNER = {
    "name": "sac",
    "shared": {
        "actor_width": 128,
        "actor_activation": "relu",
        "critic_width": 128,
        "critic_heads": 1,
        "actor_every": 2,
        "learning_rate": 1e-3,
        "target_rate": 0.02,
        "temperature": 0.1,
        "ema_rate": 0.005,
    },
}

TUNED = {
    "env": "pointmaze:large",
    "steps": 500_000,
    "log_every": 20_000,
    "eval_every": 100_000,
    "updates_per_step": 1 / 20,
    "warmup": 1200,
    "batch_size": 128,
    "discount": 0.95,
    "goal_discount": 0.9,
    "inputs": {
        "standardize": True,
        "scale_invariant": True,
        "clip": 20.0,
        "frequencies": 24,
        "frequency_scale": 0.35,
        "favour_slow": True,
        "fast_feature_weight": 0.0,
    },
    "encoder": {
        "width": 128,
        "output_scale": 10.0,
        "learning_rate": 1e-3,
        "horizon": 0.0,
        "softplus_scale": 50.0,
        "initial_lagrange_multiplier": 100.0,
        "multiplier_learning_rate": 0.0,
    },
    "waypoints": {"landmark_count": 512},
    "heading": 3.0,
    "exploration_switch_probability": 0.8,
    "straight_weight": 10.0,
    "policy_fourier_features": False,
    "goal_candidate_count": 1024,
    "goal_top_k": 2,
    "novelty_reference_count": 256,
    "agent": LEARNER,
    "goal_agent": LEARNER | {"qrl": {"latent_size": 32, "components": 8, "intervals": 4}},
    "reward": {
        "name": "tldr",
        "shared": {
            "reward_state": "next_obs",
            "width": 128,
            "features": 32,
            "scaling": "standardize",
        },
        "tldr": {"scaling": "none", "scale": 10.0},
    },
}


GPU = {
    "env": "antmaze:large",
    "steps": 7_680_000,
    "capacity": 3_840_000,
    "log_every": 384_000,
    "eval_every": 0,
    "num_envs": 256,
    "updates_per_step": 1 / 64,
    "warmup": 76_800,
    "batch_size": 1024,
    "precision": "high",
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(
        variant, tuned=METHOD | TUNED, gpu=METHOD | TUNED | GPU, paper=METHOD | PAPER
    )
