"""What each departure from the paper contributes in the ant maze. Each run reverts one.

`tldr_ablations:appendix` has the paper's own ablations, in the point maze.
"""

from typing import Any

import exjax
from exjax.runs.config.loading import select_variant, with_overrides

DEPARTURES: dict[str, dict[str, Any]] = {
    "none_put_back": {},
    "no_heading": {"heading": 0.0},
    "every_entry": {"inputs.favour_slow": False},
    "far_horizon": {
        "encoder.horizon": 500.0,
        "encoder.softplus_scale": 100.0,
        "encoder.initial_lagrange_multiplier": 3e3,
    },
    "no_waves": {"inputs.frequencies": 0},
}
APPENDIX: dict[str, dict[str, Any]] = {
    **{f"k_{k}": {"reward.neighbours": k} for k in (5, 20)},
    **{f"size_{size}": {"encoder.size": size} for size in (2, 8, 16)},
    "qrl": {"goal_agent.name": "qrl"},
}
ANT = {"env": "antmaze:large", "steps": 300_000, "seeds": (0,)}


def get_stages(variant: str = "departures") -> dict[str, Any]:
    task = select_variant(variant, departures=ANT, appendix={"seeds": (0, 1, 2)})
    tuned = with_overrides(exjax.load_config("tldr"), task)
    changes = APPENDIX if variant == "appendix" else DEPARTURES
    return {"reach": {n: with_overrides(tuned, v | {"label": n}) for n, v in changes.items()}}
