"""Planning from a dataset, gated by SAGE. With no `dataset`, maze2d's is generated.

`locomotion` is for tasks with a stride of 1. `paper` has the authors' settings for maze2d, and
`paper_antmaze` and `paper_locomotion` for the others.
"""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant, with_overrides

TASK = {"method": "plan", "env": "d4rl:maze2d-umaze", "dataset": None, "seeds": (0,)}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {
    "steps": 1_000_000,
    "log_every": 10_000,
    "eval_episodes": 1000,
    "scorer": {"name": "critic"},
    "inverse": {"conditioning": "relative_xy"},
    "objective": {"max_steps_to_goal": 800},
    "energy": {"stride": 1},
}
ANTMAZE = {
    "env": "d4rl:antmaze-large",
    "plans": {"horizon": 40, "net": {"depth": 8}},
    "objective": {"max_steps_to_goal": 1000},
}
LOCOMOTION = {
    "env": "d4rl:hopper",
    "plans": {"horizon": 10, "net": {"heads": 8}, "return_weight": 2.0},
    "scorer": {"name": "value"},
    "inverse": {"conditioning": "concatenated"},
    "objective": {"terminal_reward": -100.0},
}

OPTIMIZER = {
    "learning_rate": 2e-3,
    "warmup": 0.02,
    "final_learning_rate_fraction": 0.0,
    "max_gradient_norm": 1.0,
}

TUNED = {
    "steps": 8000,
    "eval_episodes": 300,
    "inputs": {
        "frequencies": 16,
        "frequency_scale": 0.6,
        "favour_slow": True,
        "clip": 20.0,
        "scale_invariant": True,
    },
    "batch_size": 128,
    "candidates": 32,
    "replan_every": None,
    "energy_fourier_features": False,
    "plans": {
        "horizon": 8,
        "net": {"width": 64, "depth": 2, "heads": 2, "expansion": 2},
        "relative": True,
        "prediction_type": "velocity",
        "log_time": True,
        "optimizer": OPTIMIZER,
        "ema_rate": 0.005,
        "sampler_steps": 9,
        "sampler_order": 2,
        "temperature": 1.5,  # The data is never at rest, so a start needs more varied plans.
    },
    "inverse": {
        "net": {"width": 128, "time_width": 0, "activation": "relu", "prediction_type": "velocity"},
        "conditioning": "delta",
        "batch_size": 256,
        "optimizer": OPTIMIZER,
        "sampler_steps": 5,
        "sampler_order": 2,
    },
    "objective": {"discount": 0.995, "per_step": True},
    "scorer": {
        "name": "value",
        "value": {
            "width": 128,
            "activation": "relu",
            "expectile": 0.9,
            "target_rate": 0.05,
            "optimizer": OPTIMIZER | {"learning_rate": 1e-3},
        },
        "critic": {"net": {"width": 64, "heads": 2, "expansion": 2}},
    },
    "energy": {
        "encoder_step_fraction": 0.05,
        "predictor_step_fraction": 0.45,
        "encoder": {
            "width": 64,
            "net": {"width": 32, "depth": 1, "heads": 2, "expansion": 2},
            "batch_size": 64,
            "last_momentum": 0.999,
            "optimizer": OPTIMIZER | {"learning_rate": 1e-3},
        },
        "predictor": {
            "net": {"width": 64, "depth": 1, "heads": 2, "expansion": 2},
            "output_gain": 0.3,
            "batch_size": 24,
            "rollout_weight": 0.2,
            "optimizer": OPTIMIZER | {"learning_rate": 5e-3},
        },
    },
}


# With a decision at every step, short plans do, and the time goes to the energy.
SHORT_PLANS = {
    "env": "d4rl:hopper",
    "steps": 4000,
    "eval_episodes": 50,
    "plans.horizon": 4,
    "plans.temperature": 1.0,
    "energy.encoder.residual": True,
    "energy.predictor_step_fraction": 0.95,
    "energy.predictor.rollout_weight": 0.02,
    "energy.predictor.optimizer.learning_rate": 8e-3,
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(
        variant,
        tuned=TASK | TUNED,
        locomotion=with_overrides(TASK | TUNED, SHORT_PLANS),
        paper=TASK | PAPER,
        paper_antmaze=TASK | PAPER | ANTMAZE,
        paper_locomotion=TASK | PAPER | LOCOMOTION,
    )
