"""Timing utilities and a training harness for the benchmarks."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from exjax.agents.base import OfflineAgent
from exjax.analysis.tables import Table
from exjax.runs.config.experiment import Experiment, build_experiment
from exjax.runs.config.loading import load_config, with_overrides
from exjax.runs.datasets import load_seed_dataset
from exjax.training.compilation import get_compiled_loop
from exjax.training.devices import select_device
from exjax.utils.backend import count_cores


class Measurement(NamedTuple):
    description: str
    seconds: float
    peer: str = ""
    peer_seconds: float = 0.0
    note: str = ""


def make_experiment(name: str, **overrides: Any) -> Experiment:
    return build_experiment(with_overrides(load_config(name), overrides, kind="preset"))


def make_finetuning_experiment(pretrained: str, name: str, **overrides: Any) -> Experiment:
    """Time does not depend on the weights, so the pre-trained run need only be planned."""
    directory = Path("planned").resolve()
    config = with_overrides(load_config(name), overrides | {"pretrained": str(directory)})
    return build_experiment(config, planned={directory: make_experiment(pretrained)})


def time_interleaved(calls: Mapping[Any, Callable[[], Any]], rounds: int) -> dict[Any, float]:
    """Returns the median seconds per call, which discards a first call that compiles.

    The calls are interleaved, so a change in machine load affects all of them equally.
    """
    seconds: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start_time = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(times) for name, times in seconds.items()}


class TrainingHarness:
    """Seeds just past their warm-up, in the program that `exjax run` uses."""

    def __init__(self, experiment: Experiment, seeds: int = 1, worker: int = 0) -> None:
        form, precision = jax.tree.structure(experiment.agent), experiment.run_config.precision
        self.program = get_compiled_loop(experiment.loop, form, seeds, 1, precision)
        self.device = select_device(experiment.shapes.agent, worker)
        offline = isinstance(experiment.agent, OfflineAgent)
        data = load_seed_dataset(experiment, None, {}).dataset if offline else None
        self.data = jax.device_put(data, self.device)
        states = [
            self.program.init(self.device, experiment.agent, seed, self.data)
            for seed in range(seeds)
        ]
        self.agents, self.state = (
            self.program.layout.stack_replicas(x) for x in ([experiment.agent] * seeds, states)
        )
        self.agent, self.iteration = experiment.agent, 0
        self.loop, self.starts = experiment.loop, None
        if experiment.loop.warmup_iterations:
            self.run_iterations(experiment.loop.warmup_iterations)

    def init_agent_state(self) -> Any:
        """Returns the agent's initial state."""
        return self.program.init(self.device, self.agent, 0, self.data).agent

    def run_iterations(self, iterations: int) -> None:
        """Start pools are sampled as `exjax run` does, once for each period."""
        end, period = self.iteration + iterations, self.loop.start_pool_period
        while (start := self.iteration) < end:
            self.iteration = min(end, (start // period + 1) * period) if period else end
            if period and start % period == 0:
                self.starts = self.program.sample_starts(self.device, self.state.key, start)
            arguments = self.agents, self.state, start, self.iteration, self.data, self.starts
            self.state = jax.block_until_ready(self.program.advance(self.device, *arguments))[0]


class RunProfile(NamedTuple):
    seconds: float
    compiling: float
    recording: float
    peak: float  # Bytes, sampled after each chunk.


def run_profiled(config: str, workdir: Path, cache: Path, **overrides: Any) -> RunProfile:
    """Profiles `exjax run` from start to exit, with its compilation cache under `cache`."""
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    script = Path(__file__).with_name("profiled_cli.py")
    line = [sys.executable, script, "run", config, "--workdir", workdir, "--quiet", *flags]
    start_time = time.perf_counter()
    printed = subprocess.check_output(line, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
    return RunProfile(time.perf_counter() - start_time, **json.loads(printed.splitlines()[-1]))


def print_table(title: str, *rows: list[str]) -> None:
    print(Table(title, list(rows)).to_text(), flush=True)


def print_machine() -> None:
    device = jax.devices()[0].device_kind
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    print(f"{device}, {count_cores()} cores, {versions}\n")
