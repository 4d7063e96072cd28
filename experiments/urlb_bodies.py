"""The paper's Table 5: one policy for bodies of several masses, also scored on held-out ones.

It covers ExDM and PEAC on Walker-mass's walk. `urlb_bodies:all` covers the table, with 10 seeds.
"""

import itertools
from typing import Any

from exjax.experiments._urlb import SCRATCH, list_tasks, make_stages
from exjax.runs.config.loading import select_variant

METHODS = ["icm", "rnd", "disagreement", "lbs", "peac", "diayn", "smm", "cic", "becl", "exdm"]


def get_stages(variant: str = "walk") -> dict[str, Any]:
    size = select_variant(
        variant,
        walk={"methods": ["exdm", "peac"], "tasks": ["walker_mass_walk"], "seeds": 3},
        all={"methods": METHODS, "tasks": list_tasks("walker_mass", "quadruped_mass"), "seeds": 10},
    )
    cells = itertools.product([*size.methods, SCRATCH], size.tasks)
    return make_stages(cells, size.seeds, eval_episodes=2)  # On each of six or nine bodies.
