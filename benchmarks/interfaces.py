"""Each way that users call exjax: commands, Python calls, and bare functions in a notebook."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from timing import Measurement, run_profiled, time_interleaved

import exjax
from exjax.utils.backend import is_cpu_backend


def time_commands(run: Path) -> Iterator[Measurement]:
    argument_lists = {
        "exjax --help": ["--help"],
        "exjax list": ["list"],
        "A config error": ["run", "exdm_maze", "--workdir", run, "--config.step=1"],
        "exjax eval": ["eval", run],
        "exjax export": ["export", run, "--out", run / "steps.h5", "--overwrite"],
        "exjax report": ["report", run],
    }
    call = functools.partial(subprocess.run, capture_output=True)
    calls = {
        name: functools.partial(
            call, [sys.executable, "-m", "exjax", *arguments], check="error" not in name
        )
        for name, arguments in argument_lists.items()
    }
    yield from (Measurement(*timed) for timed in time_interleaved(calls, rounds=1).items())


def time_functions(run: Path) -> Iterator[Measurement]:
    saved, key, observations = exjax.load(run), jax.random.key(0), np.zeros((10_000, 2), np.float32)
    batch, update = jax.jit(saved.agent.sample)(saved.buffer, key), jax.jit(saved.agent.update)
    calls = {
        "exjax.load, with the buffer": lambda: exjax.load(run).buffer,
        "act, one observation": lambda: saved.act(observations[0]),
        "act, 10,000 observations": lambda: saved.act(observations),
        "A bare jitted update": lambda: update(saved.state, batch, key),
    }
    for name, call in calls.items():
        blocking_call = {name: lambda call=call: jax.block_until_ready(call())}
        yield Measurement(
            name, time_interleaved(blocking_call, rounds=3 if "load" in name else 50)[name]
        )


def run_benchmark() -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        first = run_profiled("exdm_maze", directory / "1", directory / "cache")
        share = f"logs and checkpoints {first.recording / first.seconds:.1%}"
        note = f"{first.peak / 1e9:.1f} GB; {share}"
        yield Measurement("exjax run exdm_maze", first.seconds, note=note)
        second = run_profiled("exdm_maze", directory / "2", directory / "cache", steps=1000)
        yield Measurement(
            "Compiling it a second time", second.compiling, "the first", first.compiling
        )
        if not is_cpu_backend():  # On a CPU, `growth` times seeds.
            ten = run_profiled(
                "exdm_maze", directory / "3", directory / "other", seeds=[*range(10)]
            )
            note = f"{ten.seconds / first.seconds:.2f}x the time of one"
            yield Measurement("The run with ten seeds", ten.seconds, note=note)
        yield from time_commands(directory / "1")
        yield from time_functions(directory / "1")
