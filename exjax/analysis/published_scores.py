"""Scores from the papers, which reports show beside measured ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Protocol(NamedTuple):
    """How a paper measured its scores."""

    budget: str
    description: str
    #: Environment settings that give the paper's task, as their defaults do.
    settings: Mapping[str, Any]


#: By metric.
PROTOCOLS = {
    "coverage": Protocol(
        "100,000 steps",
        "Ying et al. (2025), Table 1: the mean of 10 seeds after 100,000 steps, with episodes of "
        "50 steps and the maze's default bin_size",
        {"episode_length": 50},
    ),
    "return_best": Protocol(
        "2M + 100,000 steps",
        "Ying et al. (2025), Tables 3 and 5: the mean of 10 seeds after 2M steps of pre-training "
        "and 100,000 of fine-tuning on URLB's task, with mass_scales_speed=true on walker_mass",
        {"mass_scales_speed": True, "bodies": "training"},
    ),
    "normalized_score_first_hit": Protocol(
        "1M updates, D4RL's data",
        "Lu et al. (2026): SAGE after 1M updates on D4RL's dataset, with D4RL's episode length",
        {},
    ),
}

MAZES = ["a", "b", "c", "d", "tree", "bottleneck", "large"]

#: Ying et al. (2025), Table 1: mean coverage of 10 seeds after 100,000 steps.
_COVERAGE = {
    "icm": (0.58, 0.53, 0.47, 0.49, 0.49, 0.32, 0.25),
    "rnd": (0.50, 0.39, 0.52, 0.32, 0.28, 0.33, 0.33),
    "disagreement": (0.38, 0.30, 0.41, 0.29, 0.32, 0.28, 0.21),
    "lbs": (0.32, 0.29, 0.27, 0.25, 0.22, 0.21, 0.19),
    "re3": (0.85, 0.72, 0.73, 0.74, 0.73, 0.62, 0.46),
    "mepol": (0.98, 0.99, 0.96, 0.77, 0.89, 0.62, 0.59),
    "diayn": (0.41, 0.44, 0.42, 0.37, 0.38, 0.29, 0.30),
    "smm": (0.47, 0.45, 0.36, 0.28, 0.25, 0.41, 0.34),
    "lsd": (0.45, 0.38, 0.36, 0.35, 0.28, 0.34, 0.32),
    "cic": (0.94, 0.98, 0.86, 0.74, 0.89, 0.58, 0.47),
    "becl": (0.50, 0.48, 0.42, 0.37, 0.36, 0.29, 0.25),
    "cesd": (0.70, 0.79, 0.67, 0.46, 0.37, 0.46, 0.40),
    "exdm": (0.99, 0.99, 0.98, 0.78, 0.91, 0.75, 0.71),
}

#: The paper divides square_d's bins by 28 cells, of which 22 can be reached.
_TO_REACHABLE = {"d": 28 / 22}

#: (metric, method, environment): the published mean.
PUBLISHED = {
    ("coverage", method, f"maze:square_{maze}"): value * _TO_REACHABLE.get(maze, 1)
    for method, values in _COVERAGE.items()
    for maze, value in zip(MAZES, values, strict=True)
}

DOMAINS = {
    "walker": ("stand", "walk", "run", "flip"),
    "quadruped": ("stand", "walk", "run", "jump"),
    "jaco": ("reach_top_left", "reach_top_right", "reach_bottom_left", "reach_bottom_right"),
    "hopper": ("hop", "hop_backward", "flip", "flip_backward"),
    "walker_mass": ("stand", "walk", "run", "flip"),
    "quadruped_mass": ("stand", "walk", "run", "jump"),
}

#: Ying et al. (2025), Tables 3 and 5: the best policy's return after 2M steps of pre-training and
#: 100,000 of Gaussian fine-tuning, as the mean of 10 seeds.
_RETURNS = {
    "walker": {
        "icm": (828.5, 628.8, 223.8, 400.3),
        "rnd": (878.3, 745.4, 348.0, 454.1),
        "disagreement": (749.5, 521.9, 210.5, 340.1),
        "lbs": (594.9, 603.2, 138.8, 375.3),
        "apt": (953.3, 900.0, 504.1, 675.6),
        "re3": (905.5, 777.5, 322.1, 441.7),
        "mepol": (936.0, 775.8, 306.3, 471.2),
        "diayn": (721.7, 488.3, 186.9, 317.0),
        "smm": (914.3, 709.6, 347.4, 442.7),
        "aps": (575.8, 472.5, 155.4, 374.4),
        "lsd": (770.2, 532.3, 167.1, 309.7),
        "cic": (941.1, 883.1, 399.0, 687.2),
        "becl": (951.7, 912.7, 408.6, 626.2),
        "cesd": (884.0, 838.7, 325.2, 570.9),
        "exdm": (905.9, 874.1, 389.5, 572.1),
    },
    "quadruped": {
        "icm": (298.9, 129.9, 92.1, 148.8),
        "rnd": (792.0, 544.5, 447.2, 612.0),
        "disagreement": (560.8, 382.3, 361.9, 427.9),
        "lbs": (413.0, 253.2, 203.8, 366.6),
        "apt": (582.0, 582.0, 303.0, 416.0),
        "re3": (841.0, 705.8, 453.2, 604.0),
        "mepol": (609.6, 491.3, 298.5, 595.8),
        "diayn": (640.8, 525.1, 275.1, 567.8),
        "smm": (223.9, 93.8, 91.6, 96.2),
        "aps": (484.8, 335.6, 387.8, 351.7),
        "lsd": (319.4, 186.3, 179.6, 283.5),
        "cic": (789.1, 587.8, 475.1, 630.6),
        "becl": (798.7, 694.9, 391.7, 645.5),
        "cesd": (886.5, 763.4, 636.4, 759.1),
        "exdm": (915.4, 873.6, 569.5, 755.2),
    },
    "jaco": {
        "icm": (96.5, 91.7, 84.3, 83.4),
        "rnd": (98.7, 110.3, 107.0, 105.2),
        "disagreement": (142.5, 135.1, 129.6, 118.1),
        "lbs": (166.5, 153.8, 129.6, 139.6),
        "apt": (76.7, 116.2, 121.1, 121.1),
        "re3": (109.1, 114.0, 100.7, 97.4),
        "mepol": (124.9, 138.8, 113.4, 130.6),
        "diayn": (29.7, 15.6, 30.4, 38.6),
        "smm": (57.8, 30.1, 34.8, 45.0),
        "aps": (34.0, 40.0, 29.2, 43.8),
        "lsd": (11.6, 33.6, 22.5, 6.7),
        "cic": (148.8, 167.6, 122.3, 145.9),
        "becl": (114.2, 132.2, 117.7, 144.7),
        "cesd": (155.7, 170.2, 137.3, 117.9),
        "exdm": (173.5, 202.6, 170.3, 170.5),
    },
    "hopper": {
        "icm": (82.1, 160.5, 106.9, 107.6),
        "rnd": (83.3, 267.2, 132.5, 184.0),
        "disagreement": (86.2, 255.6, 113.0, 215.3),
        "lbs": (24.8, 240.2, 88.9, 105.6),
        "apt": (133.3, 260.2, 135.7, 202.7),
        "re3": (86.5, 213.0, 113.0, 161.1),
        "mepol": (70.6, 164.0, 92.6, 119.1),
        "diayn": (1.7, 10.8, 0.7, 0.5),
        "smm": (29.3, 61.4, 47.0, 29.7),
        "aps": (1.0, 2.0, 3.0, 10.0),
        "lsd": (12.0, 6.6, 2.9, 12.2),
        "cic": (82.7, 191.6, 96.2, 161.3),
        "becl": (37.1, 68.3, 73.6, 142.7),
        "cesd": (118.4, 155.7, 46.4, 183.6),
        "exdm": (107.6, 275.8, 155.3, 220.1),
    },
    "walker_mass": {
        "icm": (665.3, 418.0, 146.2, 246.6),
        "rnd": (588.9, 386.7, 176.4, 253.8),
        "disagreement": (549.3, 331.6, 139.8, 250.0),
        "peac": (823.8, 499.9, 210.6, 320.5),
        "diayn": (502.1, 245.2, 106.8, 212.7),
        "smm": (673.5, 509.2, 220.7, 329.6),
        "cic": (824.8, 536.6, 220.7, 327.7),
        "becl": (838.6, 623.6, 238.5, 348.1),
        "exdm": (872.2, 647.6, 266.2, 396.7),
    },
    "quadruped_mass": {
        "icm": (460.2, 229.5, 215.6, 323.5),
        "rnd": (820.6, 563.7, 409.6, 589.5),
        "disagreement": (555.5, 372.4, 329.8, 506.1),
        "peac": (786.0, 754.5, 388.3, 645.6),
        "diayn": (682.7, 484.3, 371.0, 469.1),
        "smm": (357.0, 176.4, 189.7, 277.8),
        "cic": (762.5, 610.9, 442.7, 617.5),
        "becl": (729.8, 445.0, 349.4, 557.1),
        "exdm": (872.7, 717.6, 465.8, 693.7),
    },
}

PUBLISHED |= {
    ("return_best", method, f"dmc:{domain}_{task}"): value
    for domain, rows in _RETURNS.items()
    for method, values in rows.items()
    for task, value in zip(DOMAINS[domain], values, strict=True)
}

#: Lu et al. (2026). Their code counts every step from the first goal contact on.
PUBLISHED |= {
    ("normalized_score_first_hit", "plan", f"d4rl:maze2d-{maze}"): value
    for maze, value in {"umaze": 137.9, "medium": 150.8, "large": 200.6}.items()
}

#: The returns of DDPG after 2M steps on the task, from URLB's authors. Hopper has none.
EXPERT_RETURNS = {
    "dmc:walker_stand": 984,
    "dmc:walker_walk": 971,
    "dmc:walker_run": 796,
    "dmc:walker_flip": 799,
    "dmc:quadruped_stand": 920,
    "dmc:quadruped_walk": 866,
    "dmc:quadruped_run": 888,
    "dmc:quadruped_jump": 888,
    "dmc:jaco_reach_top_left": 191,
    "dmc:jaco_reach_top_right": 223,
    "dmc:jaco_reach_bottom_left": 193,
    "dmc:jaco_reach_bottom_right": 203,
}


def find_published_score(metric: str, method: str, task: Mapping[str, Any]) -> float | None:
    """Returns the paper's mean, or None unless the settings in `task` match the paper's task."""
    if (score := PUBLISHED.get((metric, method, task["env"]))) is None:
        return None
    is_same_task = all(
        value in (None, PROTOCOLS[metric].settings.get(key))
        for key, value in task.items()
        if key not in ("env", "physics")
    )
    return score if is_same_task else None
