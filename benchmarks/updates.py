"""Sampling and one update of each method, beside its matrix products alone, on a CPU."""

from collections.abc import Iterator
from typing import Any

import jax
import products
from timing import (
    Measurement,
    TrainingHarness,
    make_experiment,
    make_finetuning_experiment,
    time_interleaved,
)

from exjax.agents.base import Agent
from exjax.runs.config.experiment import Experiment
from exjax.training.loop import LoopState, run_updates
from exjax.utils import registry

UPDATES = 40
#: Offline, the updates are a whole run, so that each stage takes its share of them.
OFFLINE = {"steps": UPDATES, "generated_steps": 100_000}


def measure_update(name: str, experiment: Experiment, updates: int = UPDATES) -> Measurement:
    def run_iterations(agent: Agent, state: LoopState, data: Any) -> Any:
        return run_updates(agent, state, data or state.buffer, state.key, updates).agent

    training = TrainingHarness(experiment)
    with jax.default_device(training.device):
        arguments = jax.device_put((experiment.agent, training.state, training.data))
        run = jax.jit(run_iterations).lower(*arguments).compile()
        calls = products.make_calls(products.count_products(run, *arguments), repeats=updates)
        seconds = time_interleaved(calls | {0: lambda: jax.block_until_ready(run(*arguments))}, 7)
    update_seconds = seconds.pop(0)
    product_seconds = sum(times * elapsed / updates for times, elapsed in seconds.items())
    return Measurement(
        f"An update of {name}", update_seconds / updates, "its products", product_seconds / updates
    )


def run_benchmark() -> Iterator[Measurement]:
    for reward in sorted(registry.REWARDS.keys() - {"random"}):
        bodies = {"env": "exjax.testing:PointTestEnv"} if reward == "peac" else {}
        yield measure_update(
            reward, make_experiment("exdm_maze", **bodies, **{"reward.name": reward})
        )
    for name in ("exdm_urlb", "finetune", "tldr", "metra"):
        yield measure_update(name, make_experiment(name))
    for name in registry.DIFFUSION_LEARNERS:
        experiment = make_finetuning_experiment(
            "exdm_urlb", "finetune_diffusion", **{"agent.name": name}
        )
        yield measure_update(f"finetune_diffusion, {name}", experiment)
    for name in registry.OFFLINE_LEARNERS:
        yield measure_update(
            f"offline, {name}", make_experiment("offline", **OFFLINE, **{"agent.name": name})
        )
    yield measure_update("sage", make_experiment("sage", **OFFLINE))
    for name in ("exdm_maze:paper", "finetune:paper"):
        yield measure_update(name, make_experiment(name), updates=2)
