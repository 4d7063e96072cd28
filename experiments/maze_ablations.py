"""What each departure from the paper contributes on square_large. Each run reverts one."""

from typing import Any

import exjax
from exjax.runs.config.loading import with_overrides

PAPER_VALUES: dict[str, dict[str, Any]] = {
    "uniform_replay": {"recency": 1.0},
    "no_input_features": {"inputs.frequencies": 0},
    "no_score_features": {"reward.state_net.frequencies": 0},
    "all_noise_levels": {"reward.noising": {"t_min": 0.001, "t_max": 1.0, "spacing": "uniform"}},
    "independent_draws": {"reward.antithetic_sampling": False},
    "linear_reward": {"reward.reward_transform": "linear", "reward.scaling": "divide"},
    "no_weight_average": {"reward.ema_rate": 1.0},
    "first_state": {"reward.reward_state": "obs"},
    "long_horizon": {"discount": 0.99, "n_step": 3, "agent.target_rate": 0.01},
    "little_noise": {"agent.noise": 0.2, "agent.action_penalty": 0.0},
}


def get_stages() -> dict[str, Any]:
    tuned = exjax.load_config("exdm_maze")
    runs = {
        name: with_overrides(tuned, values | {"label": name, "seeds": (0, 1, 2)})
        for name, values in PAPER_VALUES.items()
    }
    return {"explore": runs}
