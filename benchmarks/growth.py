"""How a run's time and memory grow with ten times its steps, buffer or seeds."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import Measurement, RunProfile, run_profiled

BASE = {"steps": 20_000, "capacity": 1_000_000, "seeds": [0]}
TENFOLD = {"steps": 200_000, "capacity": 10_000_000, "seeds": [*range(10)]}


def run_benchmark() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as name:

        def run(description: str, **changes: object) -> RunProfile:
            return run_profiled(
                "exdm_maze", Path(name, description), Path(name, "c", description), **BASE | changes
            )

        base = run("base")
        for key, value in TENFOLD.items():
            scaled = run(key, **{key: value})
            time, memory = scaled.seconds / base.seconds, scaled.peak / base.peak
            note = f"{time:.2f}x the time, {memory:.2f}x the memory"
            yield Measurement(f"Ten times the {key}", scaled.seconds, note=note)
