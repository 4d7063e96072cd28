"""A whole step of fine-tuning, beside eager PyTorch with dm_control."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dm_control import suite
from timing import Measurement, TrainingHarness, make_experiment, time_interleaved
from torch_comparison import (
    DEVICE,
    compute_output_gap,
    convert_batch,
    format_output_gap,
    select_thread_count,
)
from torch_exdm import DDPG, to_tensor

STEPS = 40


class EagerLoop:
    """Acts, steps dm_control, stores the step, and updates on every second one."""

    def __init__(self, baseline: DDPG, domain: str, task: str, warmup: int) -> None:
        self.baseline, self.agent, self.rng = baseline, baseline.agent, np.random.default_rng(0)
        self.env = suite.load(domain, task, environment_kwargs={"flat_observation": True})
        self.limits = self.env.action_spec()
        self.time_step, self.count = self.env.reset(), 0
        sizes = len(self.time_step.observation["observations"]), *self.limits.shape, 1
        self.obs, self.action, self.reward = (np.zeros((100_000, n), np.float32) for n in sizes)
        self.starts: list[int] = []  # Of the windows that lie inside an episode.
        self.time = 0
        for _ in range(warmup):
            self.collect_step()

    def collect_step(self) -> None:
        self.obs[self.count] = self.time_step.observation["observations"]
        action = self.action[self.count] = self.baseline.act(self.obs[self.count])
        low, high = self.limits.minimum, self.limits.maximum
        self.time_step = self.env.step(low + (action + 1) / 2 * (high - low))
        self.reward[self.count] = self.time_step.reward
        if self.time >= self.agent.n_step:
            self.starts.append(self.count - self.agent.n_step)
        self.count, self.time = self.count + 1, self.time + 1
        if self.time_step.last():
            self.time_step, self.time = self.env.reset(), 0

    def run_iterations(self, steps: int) -> None:
        n, size = self.agent.n_step, self.agent.batch_size
        powers = self.agent.discount ** np.arange(n + 1, dtype=np.float32)
        for step in range(steps):
            self.collect_step()
            if step % 2:
                indices = np.array(
                    [self.starts[i] for i in self.rng.integers(0, len(self.starts), size)]
                )
                reward = self.reward[indices[:, None] + np.arange(n), 0] @ powers[:n]
                batch = (
                    self.obs[indices],
                    self.action[indices],
                    self.obs[indices + n],
                    powers[n],
                    reward,
                )
                metrics = self.baseline.update_networks(
                    *(to_tensor(column).to(DEVICE) for column in batch)
                )
        float(metrics["actor_loss"])


def update_baseline(baseline: DDPG, batch: Any) -> dict[str, Any]:
    return baseline.update_networks(*convert_batch(batch))


def compare_step(domain: str, task: str) -> Measurement:
    experiment = make_experiment("finetune:paper", env=f"dmc:{domain}_{task}")
    training = TrainingHarness(experiment)
    baseline = DDPG(experiment.agent, training.state.agent, DEVICE)
    eager = EagerLoop(baseline, domain, task, experiment.loop.loop_config.warmup)
    select_thread_count(lambda: eager.run_iterations(2))
    calls = {
        "exjax": lambda: training.run_iterations(STEPS),
        "torch": lambda: eager.run_iterations(STEPS),
    }
    exjax_seconds, torch_seconds = time_interleaved(calls, rounds=3).values()
    start = experiment.agent, training.init_agent_state(), training.state.buffer
    gap = compute_output_gap(*start, DDPG, update_baseline)
    description = f"A step of finetune:paper, {domain}"
    return Measurement(
        description, exjax_seconds / STEPS, "PyTorch", torch_seconds / STEPS, format_output_gap(gap)
    )


def run_benchmark() -> Iterator[Measurement]:
    yield compare_step("walker", "run")
