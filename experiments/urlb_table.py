"""The paper's Table 3, with the same fine-tuner from scratch beside it.

It covers ExDM on a task of each domain. `urlb_table:exdm` covers ExDM on the 16 tasks, and
`urlb_table:all` every method and task with 10 seeds.
"""

import itertools
from typing import Any

from exjax.experiments._urlb import ALL_TASKS, SCRATCH, make_stages
from exjax.runs.config.loading import select_variant
from exjax.utils.registry import REWARDS

FOUR = ["walker_run", "quadruped_walk", "jaco_reach_top_left", "hopper_hop"]
METHODS = [name for name in REWARDS if name not in ("random", "peac")]


def get_stages(variant: str = "four") -> dict[str, Any]:
    four = [*itertools.product(["exdm", SCRATCH], FOUR), ("rnd", "quadruped_walk")]
    every = [*itertools.product([*METHODS, SCRATCH], ALL_TASKS)]
    exdm = [*itertools.product(["exdm"], ALL_TASKS), *itertools.product([SCRATCH], FOUR)]
    size = select_variant(
        variant,
        four={"cells": four, "seeds": 3},
        exdm={"cells": exdm, "seeds": 3},
        all={"cells": every, "seeds": 10},
    )
    return make_stages(size.cells, size.seeds)
