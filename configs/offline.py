"""A policy learned from a dataset. `agent.name` picks `bc`, `iql`, `dql` or `idql`."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import select_variant

TASK = {"method": "offline", "env": "d4rl:maze2d-umaze", "dataset": None, "seeds": (0,)}

# The usual sizes for these methods on D4RL.
PAPER = {"steps": 1_000_000, "log_every": 10_000, "eval_episodes": 100, "agent": {"name": "iql"}}

TUNED = {
    "steps": 20_000,
    "eval_episodes": 100,
    "n_step": 5,
    "inputs": {"scale_invariant": True},
    "rescale_rewards": True,
    "task_reward": {"scaling": "standardize"},
    "agent": {
        "name": "iql",
        "shared": {
            "critic": {
                "width": 128,
                "use_layer_norm": True,
                "learning_rate": 1e-3,
                "target_rate": 0.02,
            },
            "width": 128,
            "net": {
                "width": 128,
                "blocks": 2,
                "hidden": 0,
                "time_width": 0,
                "activation": "relu",
                "dropout": 0.0,
                "prediction_type": "velocity",
            },
            "learning_rate": 1e-3,
        },
        "iql": {"standardize_advantages": True},
        "idql": {"candidates": 32},
    },
}


def get_config(variant: str = "tuned") -> ConfigDict:
    return select_variant(variant, tuned=TASK | TUNED, paper=TASK | PAPER)
