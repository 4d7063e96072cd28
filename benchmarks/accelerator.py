"""Checks an accelerator within ten minutes: python benchmarks/accelerator.py [SECTION ...]

Each row is printed when it finishes. The timings run alone, and then the learning runs share the
device, as separate processes. On a CPU it runs at small sizes. The exit status is 1 if a check
fails or is cut off.
"""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the device.
os.environ.setdefault("MUJOCO_GL", "disable")

import jax
import numpy as np
from timing import TrainingHarness, make_experiment, print_machine, time_interleaved

import exjax
from exjax.runs.storage.run_directory import RunDirectory
from exjax.utils import registry
from exjax.utils.backend import count_cores, is_cpu_backend
from exjax.utils.prng import make_key

TIMEOUT_SECONDS = 590
TASK = "dmc:walker_run"
SEED_COUNTS, ENV_COUNTS = ((1, 4), (1, 16)) if is_cpu_backend() else ((1, 10, 100), (16, 256, 1024))
#: A few updates, to show that a method compiles and stays finite.
SHORT_ONLINE = {"steps": 1000, "warmup": 500, "num_envs": 10, "eval_every": 0, "eval_episodes": 1}
SHORT_OFFLINE = {"steps": 20, "generated_steps": 10_000, "eval_episodes": 2, "episode_length": 50}
START_TIME = time.monotonic()


class Row(NamedTuple):
    name: str
    result: str
    passed: bool | None = None  # None for a measurement with no limit.


def make_training(seed_count: int, **overrides: Any) -> TrainingHarness:
    return TrainingHarness(make_experiment("exdm_maze", capacity=2**17, **overrides), seed_count)


def time_trainings(
    builders: dict[Any, Callable[[], TrainingHarness]], iterations: int
) -> dict[Any, float]:
    """Seconds per iteration. All are compiled at once, and then timed in turns."""
    with ThreadPoolExecutor(count_cores()) as pool:
        trainings = list(pool.map(lambda build: build(), builders.values()))
    calls = [functools.partial(training.run_iterations, iterations) for training in trainings]
    seconds = time_interleaved(dict(zip(builders, calls, strict=True)), rounds=3)
    return {case: total / iterations for case, total in seconds.items()}


def time_seeds() -> Iterator[Row]:
    builders = {count: functools.partial(make_training, count) for count in SEED_COUNTS}
    seconds = time_trainings(builders, iterations=100)
    for count, each in seconds.items():
        result = f"{each * 1e3:.2f} ms an iteration, {each / seconds[1]:.2f}x the time of one seed"
        yield Row(f"exdm_maze, seeds: {count}", result)


def time_torch_baselines() -> Iterator[Row]:
    for module in ("exdm", "planner"):
        for name, seconds, peer, peer_seconds, note in importlib.import_module(
            module
        ).run_benchmark():
            ratio = f"{peer_seconds / seconds:.2f}x as fast as {peer}; " if peer else ""
            yield Row(name, f"{seconds * 1e3:.3g} ms; {ratio}{note}")


def time_physics() -> Iterator[Row]:
    settings = {"env": TASK, "reward.name": "random", "warmup": 0, "steps": 2**20}
    builders = {
        (count, physics): functools.partial(
            make_training, 1, num_envs=count, physics=physics, **settings
        )
        for count in ENV_COUNTS
        for physics in ("mjx", "c")
    }
    seconds = time_trainings(builders, iterations=25)
    for count in ENV_COUNTS:
        mjx, c = (count / seconds[count, physics] for physics in ("mjx", "c"))
        yield Row(f"{TASK}, environments: {count:,}", f"MJX {mjx:,.0f}, C {c:,.0f} steps/s")


def compare_physics() -> Row:
    """One step from each of 64 states of a random rollout."""
    c, mjx = (exjax.make_env(TASK, physics=physics) for physics in ("c", "mjx"))
    actions = np.random.default_rng(0).uniform(-1, 1, (64, c.spec.action_size)).astype(np.float32)
    start, _ = c.reset(make_key(0))
    visited = jax.device_get(
        jax.lax.scan(lambda s, a: (c.step(s, a)[0], s.infos), start, actions)[1]
    )
    expected, actual = (
        np.asarray(
            jax.jit(jax.vmap(env.step))(env.restore_state(visited, make_key(0)), actions)[1].obs
        )
        for env in (c, mjx)
    )
    gaps = np.max(abs(expected - actual) / (1 + abs(expected)), axis=1)
    result = f"median gap {np.median(gaps):.0e}, worst {gaps.max():.0e}"
    return Row(
        "MJX against C, one step", result, bool(np.median(gaps) < 1e-4 and gaps.max() < 1e-2)
    )


def run_config(config: str, workdir: Path, **overrides: Any) -> dict[str, float]:
    """Runs the command in a new process, and returns its metrics as means over seeds."""
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "exjax", "run", config, "--workdir", workdir, "--quiet"]
    timeout = TIMEOUT_SECONDS - (time.monotonic() - START_TIME) - 1
    process = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=timeout)
    if process.returncode:
        raise RuntimeError(f"{config}: {process.stderr.strip().splitlines()[-1]}")
    metrics = json.loads((workdir / "summary.json").read_text())["metrics"]
    return {name: float(np.mean(values)) for name, values in metrics.items()}


def check_coverage(directory: Path, config: str, seed_count: int) -> Row:
    """Uniform random actions cover 0.39 of this maze."""
    seeds = [*range(seed_count)]
    coverage = run_config(config, directory / f"{config}_{seed_count}", seeds=seeds)["coverage"]
    return Row(f"{config}, seeds: {seed_count}", f"coverage {coverage:.3f}", coverage > 0.8)


def check_resume(directory: Path) -> Row:
    for name, steps in [("resumed", 2000), ("resumed", 4000), ("whole", 4000)]:
        run_config("exdm_maze", directory / name, steps=steps)
    states = (jax.tree.leaves(exjax.load(directory / name).state) for name in ("whole", "resumed"))
    gap = max(float(abs(a - b).max(initial=0)) for a, b in zip(*states, strict=True))
    return Row("A resumed run against a whole one", f"largest gap {gap:.0e}", gap == 0)


def check_method(directory: Path, config: str, overrides: dict[str, Any]) -> Row:
    """`exjax run` fails if the parameters become NaN or infinite."""
    names = [value for key, value in overrides.items() if key.endswith(".name")]
    label = " ".join([config, *names])
    run_config(config, directory / label, **overrides)
    return Row(label, "trains", True)


def check_learning(directory: Path, config: str, metric: str) -> Row:
    """The metric's last value must be at least twice its first."""
    run_config(config, directory / config)
    values = [row[metric] for row in RunDirectory(directory / config).read_rows() if metric in row]
    return Row(config, f"{metric} {values[0]:.0f} to {values[-1]:.0f}", values[-1] > 2 * values[0])


def run_checks(checks: list[Callable[[], Row]]) -> Iterator[Row]:
    with ThreadPoolExecutor(count_cores()) as pool:
        for future in as_completed([pool.submit(check) for check in checks]):
            error = future.exception()
            yield Row(type(error).__name__, str(error)[-300:], False) if error else future.result()


def check_main_job(directory: Path) -> Iterator[Row]:
    checks = [
        functools.partial(check_coverage, directory, "exdm_maze", 1 if is_cpu_backend() else 10),
        functools.partial(check_resume, directory),
        compare_physics,
    ]
    if not is_cpu_backend():
        checks.append(functools.partial(check_coverage, directory, "exdm_maze:gpu", 1))
        checks.append(functools.partial(check_learning, directory, "finetune:gpu", "train_return"))
    yield from run_checks(checks)


def check_methods(directory: Path) -> Iterator[Row]:
    bodies = {"env": "exjax.testing:PointTestEnv"}
    cases = [
        ("exdm_maze", SHORT_ONLINE | {"reward.name": name} | (bodies if name == "peac" else {}))
        for name in registry.REWARDS
    ]
    cases += [("offline", SHORT_OFFLINE | {"agent.name": n}) for n in registry.OFFLINE_LEARNERS]
    cases += [("sage", SHORT_OFFLINE), ("tldr", SHORT_ONLINE), ("metra", SHORT_ONLINE)]
    (maze := directory / "goal.txt").write_text("S..G\n")
    task = SHORT_ONLINE | {"env": f"maze:{maze}"}
    yield check_method(directory, "exdm_urlb", task)
    task |= {"pretrained": directory / "exdm_urlb"}
    cases += [("finetune", task)]
    cases += [("finetune_diffusion", task | {"agent.name": n}) for n in registry.DIFFUSION_LEARNERS]
    yield from run_checks([functools.partial(check_method, directory, *case) for case in cases])


def main(*names: str) -> int:
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        sections = {
            "seeds": time_seeds,
            "torch": time_torch_baselines,
            "physics": time_physics,
            "learning": functools.partial(check_main_job, Path(directory)),
            "methods": functools.partial(check_methods, Path(directory)),
        }
        if not set(names) <= sections.keys():
            raise SystemExit(f"choose from: {' '.join(sections)}")
        print_machine()
        for name in names or sections:
            try:
                for row in sections[name]():
                    failures += [row] * (row.passed is False)
                    print_row(row)
            except ImportError as error:
                print_row(Row(name, f"not run: {error}"))
    return int(bool(failures))


def print_row(row: Row) -> None:
    verdict = {True: "ok", False: "FAILED", None: ""}[row.passed]
    elapsed = time.monotonic() - START_TIME
    print(f"{elapsed:4.0f} s  {verdict:6}  {row.name}: {row.result}", flush=True)


def handle_timeout() -> None:
    print_row(Row("Timeout", "name the remaining sections to run them", False))
    os._exit(1)


if __name__ == "__main__":
    timer = threading.Timer(TIMEOUT_SECONDS, handle_timeout)
    timer.daemon = True
    timer.start()
    sys.exit(main(*sys.argv[1:]))
