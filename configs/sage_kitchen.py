"""`sage` for D4RL's Kitchen. Set `dataset`, and for the mixed data `env=d4rl:kitchen-mixed`."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import convert_to_dict, load_config, select_variant
from exjax.runs.config.validation import merge_configs

TASK = {"env": "d4rl:kitchen-partial"}

# Each overrides the same variant of `sage`.
PAPER = {"inverse": {"conditioning": "concatenated"}, "objective": {"max_steps_to_goal": None}}
TUNED = {
    "eval_episodes": 20,
    "plans": {"temperature": 1.0},
    # Fourier features resolve positions among walls, and here would amplify the objects' noise.
    "inputs": {"frequencies": 0, "favour_slow": False},
}


def get_config(variant: str = "tuned") -> ConfigDict:
    changes = convert_to_dict(select_variant(variant, tuned=TASK | TUNED, paper=TASK | PAPER))
    return ConfigDict(merge_configs(convert_to_dict(load_config(f"sage:{variant}")), changes))
