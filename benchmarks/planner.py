"""A planning decision, beside PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import Measurement, make_experiment, time_interleaved
from torch_comparison import DEVICE, format_output_gap, make_variants
from torch_planner import TorchPlanner

from exjax.agents.planner.agent import Planner, PlannerState
from exjax.agents.planner.trajectory_diffusion import TrajectoryDiffusionState
from exjax.runs.config.experiment import Experiment
from exjax.runs.config.loading import load_config
from exjax.training.compiler_options import get_compiler_options
from exjax.types import Array
from exjax.utils.backend import set_matmul_precision

KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnums=1, compiler_options=get_compiler_options(runs_once=True))
def init_state(planner: Planner, spec: Any) -> PlannerState:
    """The layers that start at zero get small weights, so that every part shows in the output."""
    state = planner.init(KEY, spec)
    net = state.plans.net
    average = jax.tree.map(lambda x: x + 0.01 * jax.random.normal(KEY, x.shape), net.average)
    # An untrained sampler magnifies its noise by about this factor.
    offset_rms = state.plans.offset_rms / 150
    return state.replace(plans=TrajectoryDiffusionState(net.replace(average=average), offset_rms))


@jax.jit
def select_action(
    planner: Planner, state: PlannerState, obs: Array
) -> tuple[Array, Array, list[Array]]:
    """The chosen plan, the action, and the noises that they came from."""
    shapes = (planner.candidates, state.plans.offset_rms.size), (state.spec.action_size,)
    noises = [jax.random.normal(KEY, shape) for shape in shapes]
    normal = jax.random.normal
    with (
        mock.patch("jax.random.normal", lambda _, shape, *__: normal(KEY, shape)),
        set_matmul_precision("highest"),
    ):
        action, carry = planner.act(state, planner.begin_episode(state, None, KEY), obs, KEY, False)
    return carry.plan, action, noises


def make_default_size_experiment() -> Experiment:
    """The paper's networks and samplers, which are what the baseline has."""
    tuned = load_config("sage")
    sizes = {
        "candidates": tuned.candidates,
        "plans.horizon": tuned.plans.horizon,
        "plans.net": tuned.plans.net.to_dict(),
        "plans.sampler_steps": tuned.plans.sampler_steps,
        "scorer.net": tuned.plans.net.to_dict(),
        "inverse.net.width": tuned.inverse.net.width,
        "inverse.sampler_steps": tuned.inverse.sampler_steps,
    }
    return make_experiment("sage:paper", **sizes)


def compare_decision(
    description: str, experiment: Experiment, repeats: int, with_gate: bool
) -> Iterator[Measurement]:
    """Each timed call makes `repeats` decisions, to amortize switching between the libraries."""
    obs = jnp.array([0.3, -0.5, 0.1, 1.0])
    gated: Any = experiment.agent
    ungated, state = gated.get_ablations()["gate"], init_state(gated, experiment.env.spec)
    plan, action, (plan_noise, action_noise) = jax.device_get(select_action(ungated, state, obs))

    inputs = obs, plan_noise.reshape(len(plan_noise), -1, len(obs)), action_noise
    first, code, noise = (torch.tensor(np.array(x), device=DEVICE) for x in inputs)
    baseline = TorchPlanner(ungated, state, DEVICE)
    baseline_call = functools.partial(
        baseline.select_action, first, code, gated.inverse.temperature * noise
    )
    plans, scores, baseline_action = (x.cpu() for x in baseline_call())
    plan_gap = np.abs(plans[scores.argmax()].numpy() - plan).max() / np.abs(plan).max()
    gap = max(plan_gap, np.abs(baseline_action.numpy() - action).max())

    def make_exjax_call(planner: Planner) -> Any:
        planner = jax.device_put(planner)
        return lambda: [
            jax.block_until_ready(select_action(planner, state, obs)) for _ in range(repeats)
        ]

    def run_baseline(select_action: Any) -> list[torch.Tensor]:
        return [select_action()[2].cpu() for _ in range(repeats)]

    variants = make_variants(baseline_call)
    calls = {peer: functools.partial(run_baseline, call) for peer, call in variants.items()}
    calls |= {"exjax": make_exjax_call(ungated)}
    calls |= {"gated": make_exjax_call(gated)} if with_gate else {}
    seconds = {name: total / repeats for name, total in time_interleaved(calls, rounds=7).items()}
    for peer in variants:
        yield Measurement(
            description, seconds["exjax"], peer, seconds[peer], format_output_gap(gap)
        )
    if with_gate:
        added = seconds["gated"] / seconds["exjax"] - 1
        yield Measurement("The same with the gate", seconds["gated"], note=f"it adds {added:.1%}")


def run_benchmark() -> Iterator[Measurement]:
    yield from compare_decision(
        "A decision at sage's sizes", make_default_size_experiment(), repeats=30, with_gate=False
    )
    yield from compare_decision(
        "A decision of sage:paper", make_experiment("sage:paper"), repeats=1, with_gate=True
    )
