"""Planning to any goal from reward-free data, such as the run of `exdm_maze` in `dataset`."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import load_config, select_variant, with_overrides

TUNED = {
    "method": "plan_to_goals",
    "env": None,  # That of the run in `dataset`.
    "episode_length": 100,
    "eval_episodes": 1,
    "steps": 8000,
    "candidates": 24,
    "inputs.frequencies": 16,
    "inputs.quantiles": 96,
    "inputs.frequency_scale": 1.0,
    "plans.horizon": 4,
    "plans.temperature": 1.0,
    "plans.sampler_steps": 5,
    "energy_fourier_features": True,
    "energy.baselines": False,
    "energy.predictor.window": 4,
    "energy.predictor.rollout_steps": 2,
    "energy.predictor.batch_size": 64,
    "scorer": {
        "name": "distance",
        "trail_weight": 0.3,
        "jump_weight": 4.0,
        "patience": 0.5,
        "encoder": {
            "size": 32,
            "width": 128,
            "output_scale": 10.0,
            "learning_rate": 3e-3,
            "horizon": 0.0,
            "softplus_scale": 15.0,
            "initial_lagrange_multiplier": 1.5,
            "multiplier_learning_rate": 0.0,
        },
    },
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(variant, tuned=with_overrides(load_config("sage"), TUNED))
