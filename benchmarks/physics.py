"""C MuJoCo in the compiled loop, beside a Python loop over dm_control."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from dm_control import manipulation, suite
from timing import Measurement, TrainingHarness, make_experiment, time_interleaved

ENVS = 16
STEPS = 250  # For each environment and round: a whole episode of Jaco, with its reset.
ORIGINALS: dict[str, Callable[[], Any]] = {
    "dmc:walker_walk": lambda: suite.load("walker", "walk"),
    "dmc:quadruped_walk": lambda: suite.load("quadruped", "walk"),
    "dmc:hopper_hop": lambda: suite.load("hopper", "hop"),
    "dmc:jaco_reach_top_left": lambda: manipulation.load("reach_duplo_features"),
}


def make_python_loop(make: Callable[[], Any], count: int) -> Callable[[], None]:
    """Uniform actions and flat observations. Unlike exjax, it stores nothing."""
    envs, rng = [make() for _ in range(count)], np.random.default_rng(0)
    spec = envs[0].action_spec()

    def run() -> None:
        for actions in rng.uniform(spec.minimum, spec.maximum, (STEPS, count, *spec.shape)):
            for env, action in zip(envs, actions, strict=True):
                np.concatenate([np.ravel(x) for x in env.step(action).observation.values()])

    return run


def make_compiled_loop(name: str, count: int) -> Callable[[], None]:
    settings = {"env": name, "physics": "c", "reward.name": "random", "num_envs": count}
    training = TrainingHarness(make_experiment("exdm_maze", **settings, steps=count))
    return lambda: training.run_iterations(STEPS)


def run_benchmark() -> Iterator[Measurement]:
    for name, make in ORIGINALS.items():
        calls = {
            "dm_control": make_python_loop(make, ENVS),
            "exjax": make_compiled_loop(name, ENVS),
        }
        baseline_seconds, exjax_seconds = (
            s / (STEPS * ENVS) for s in time_interleaved(calls, rounds=3).values()
        )
        yield Measurement(f"A step of {name}", exjax_seconds, "dm_control", baseline_seconds)
