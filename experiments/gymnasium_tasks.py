"""The default configs in Gymnasium environments, beside random actions.

Each run sets only the environment, `steps` and `coverage`. `gymnasium_tasks:held_out` has
environments that no setting was tuned on. It needs the extras `kitchen` and `mujoco`.
"""

from typing import Any

import exjax
from exjax.runs.config.loading import select_variant, with_overrides

ROBOTICS = "gymnasium:gymnasium_robotics"
#: PointMaze_Large-v3, with every episode starting in one corner. It has 736 free bins.
LARGE_MAZE = [
    [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
    [1, "r", 0, 0, 0, 1, 0, 0, 0, 0, 0, 1],
    [1, 0, 1, 1, 0, 1, 0, 1, 0, 1, 0, 1],
    [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1],
    [1, 0, 1, 1, 1, 1, 0, 1, 1, 1, 0, 1],
    [1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 1],
    [1, 1, 0, 1, 0, 1, 0, 1, 0, 1, 1, 1],
    [1, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1],
    [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
]

TUNED_ON = {
    "seeds": (0, 1, 2),
    "explore": {
        "large_maze": {
            "env": f"{ROBOTICS}:PointMaze_Large-v3",
            "env_kwargs": {"maze_map": LARGE_MAZE},
            "steps": 100_000,
            "coverage": {
                "indices": (0, 1),
                "low": (-5, -3.5),
                "high": (5, 3.5),
                "bin_count": (40, 28),
            },
        },
        "mountain_car": {
            "env": "gymnasium:MountainCarContinuous-v0",
            "steps": 40_000,
            "coverage": {"indices": (0, 1), "bin_count": 40},
        },
    },
    "finetune": ["mountain_car"],
    "reach": {
        "umaze": {"env": f"{ROBOTICS}:PointMaze_UMaze-v3", "steps": 100_000},
        "medium_maze": {"env": f"{ROBOTICS}:PointMaze_Medium-v3", "steps": 200_000},
    },
}

HELD_OUT = {
    "seeds": (0,),
    "explore": {
        "swimmer": {
            "env": "gymnasium:Swimmer-v5",
            "env_kwargs": {"exclude_current_positions_from_observation": False},
            "steps": 100_000,
            "coverage": {"indices": (0, 1), "low": -10, "high": 10, "bin_count": 80},
        },
        "reacher": {
            "env": "gymnasium:Reacher-v5",
            "steps": 40_000,
            "coverage": {"indices": (8, 9), "low": -0.42, "high": 0.42, "bin_count": 40},
        },
        "double_pendulum": {
            "env": "gymnasium:InvertedDoublePendulum-v5",
            "steps": 40_000,
            "coverage": {"indices": (0, 1), "low": -1, "high": 1, "bin_count": 40},
        },
    },
    "finetune": ["reacher", "double_pendulum"],
    "reach": {"large_maze": {"env": f"{ROBOTICS}:PointMaze_Large-v3", "steps": 400_000}},
}


def get_stages(variant: str = "tuned_on") -> dict[str, Any]:
    tasks = select_variant(variant, tuned_on=TUNED_ON, held_out=HELD_OUT).to_dict()

    def make_config(name: str, values: dict[str, Any]) -> dict[str, Any]:
        return with_overrides(exjax.load_config(name), values | {"seeds": tasks["seeds"]})

    explore, finetune, reach = {}, {}, {}
    for task, values in tasks["explore"].items():
        explore[f"{task}-exdm"] = make_config("exdm", values)
        explore[f"{task}-random"] = make_config("exdm", values | {"reward.name": "random"})
    for task in tasks["finetune"]:
        values = {"env": tasks["explore"][task]["env"], "steps": 20_000}
        pretrained = {"pretrained": f"sweep:explore/{task}-exdm"}
        finetune[f"{task}-exdm"] = make_config("finetune", values | pretrained)
        finetune[f"{task}-scratch"] = make_config("finetune", values)
    for task, values in tasks["reach"].items():
        reach[f"{task}-tldr"] = make_config("tldr", values | {"eval_episodes": 100})
    return {"explore": explore, "finetune": finetune, "reach": reach}
