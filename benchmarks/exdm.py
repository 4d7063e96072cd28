"""An iteration of ExDM pre-training, beside PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from timing import Measurement, TrainingHarness, make_experiment, time_interleaved
from torch_comparison import (
    DEVICE,
    compute_output_gap,
    convert_batch,
    format_output_gap,
    make_variants,
)
from torch_exdm import ExDM

from exjax.rewards.base import get_uniform_batch
from exjax.utils.backend import is_cpu_backend
from exjax.utils.prng import make_key

NO_DROPOUT = {"reward.state_net.dropout": 0, "reward.action_net.dropout": 0}


def update_baseline(baseline: ExDM, batch: Any) -> dict[str, Any]:
    return baseline.update(convert_batch(batch)[:4], convert_batch(get_uniform_batch(batch))[:4])


def compare_iteration(name: str, iterations: int) -> Iterator[Measurement]:
    """For one update. exjax's time includes its environment steps."""
    experiment = make_experiment(name)
    training, loop_config = TrainingHarness(experiment), experiment.loop.loop_config
    updates = round(iterations * loop_config.num_envs * loop_config.updates_per_step)
    buffer, key = training.state.buffer, make_key(0)
    windows = convert_batch(
        jax.jit(lambda b: b.get_n_step_batch(b.draw(key, 4000), 3, 0.99))(buffer)
    )[:4]
    baseline = ExDM(experiment.agent, training.state.agent, DEVICE)

    def run_baseline(iterate: Callable[[], dict[str, Any]]) -> float:
        return float([iterate() for _ in range(updates)][-1]["actor_loss"])

    variants = make_variants(lambda: baseline.run_iteration(windows))
    calls = {peer: functools.partial(run_baseline, iterate) for peer, iterate in variants.items()}
    seconds = time_interleaved(
        {"exjax": lambda: training.run_iterations(iterations)} | calls, rounds=3
    )

    no_dropout = make_experiment(name, **NO_DROPOUT)
    state = jax.tree.structure(no_dropout.shapes.agent).unflatten(
        jax.tree.leaves(training.init_agent_state())
    )
    gap = compute_output_gap(no_dropout.agent, state, training.state.buffer, ExDM, update_baseline)
    for peer in variants:
        times = seconds["exjax"] / updates, seconds[peer] / updates
        yield Measurement(
            f"An iteration of {name}", times[0], peer, times[1], format_output_gap(gap)
        )


def run_benchmark() -> Iterator[Measurement]:
    yield from compare_iteration("exdm_maze", iterations=50)
    yield from compare_iteration("exdm_maze:paper", iterations=1 if is_cpu_backend() else 10)
