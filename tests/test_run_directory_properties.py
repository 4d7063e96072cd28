"""Random sequences of commands, kills and file corruption on one run directory."""

import contextlib
import copy
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_refused, create_stub_config, read_directory
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import exjax
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory

MAX_STEPS, MAX_SEED_COUNT = 16, 3
WRITE_CALLS = [
    *((Path, name) for name in ("replace", "rename", "unlink", "write_text")),
    (shutil, "rmtree"),
    (MetricsLogger, "_append_row"),
]


class SimulatedKill(BaseException):
    pass


@contextlib.contextmanager
def kill_at_write(write_index):
    """That write and all later ones fail, so no cleanup handler reaches the disk either."""
    counter = itertools.count()

    def wrap_call(function):
        def call(*arguments, **options):
            if next(counter) >= write_index:
                raise SimulatedKill
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedKill):
        for owner, name in WRITE_CALLS:
            patch.setattr(owner, name, wrap_call(getattr(owner, name)))
        yield


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """An uninterrupted run, as (its metric rows, a `LoadedRun` for each seed)."""
    workdir, seeds = tmp_path_factory.mktemp("reference"), tuple(range(MAX_SEED_COUNT))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("exjax.analysis.run_figures.draw_figures", lambda run: None)
        exjax.run(create_stub_config(steps=MAX_STEPS, seeds=seeds), workdir, False)
    return RunDirectory(workdir).read_rows(), [exjax.load(workdir, seed) for seed in seeds]


def assert_correct_summary(summary, reference_rows, steps):
    for index, seed in enumerate(summary["seeds"]):
        returns = [r["return"] for r in reference_rows if r["seed"] == seed and r["step"] <= steps]
        assert summary["metrics"]["return"][index] == returns[-1]
        assert summary["metrics"]["return_best"][index] == max(returns)
        assert summary["metrics"]["return_curve_mean"][index] == pytest.approx(np.mean(returns))


class RunDirectoryMachine(RuleBasedStateMachine):
    def __init__(self, root, reference_run):
        super().__init__()
        self.workdir = Path(tempfile.mkdtemp(dir=root)) / "run"
        self.reference_rows, self.reference_states = reference_run
        self.steps, self.seed_count = 4, 1
        self.finished_summary = None
        self.saved_steps = {}
        self.is_damaged = False

    def create_config(self, **overrides):
        run_settings = {
            "steps": self.steps,
            "seeds": tuple(range(self.seed_count)),
            "save_seconds": 0,
        }
        return create_stub_config(**run_settings | overrides)

    @initialize(write_index=st.integers(0, 60))
    def start_run(self, write_index):
        self.kill_run(write_index, False, False)

    @rule(extends=st.booleans(), adds_seed=st.booleans())
    def run_command(self, extends, adds_seed):
        self.steps = min(self.steps + 4 * extends, MAX_STEPS)
        self.seed_count = min(self.seed_count + adds_seed, MAX_SEED_COUNT)
        contents_before = read_directory(self.workdir)
        try:
            summary = exjax.run(self.create_config(), self.workdir, False)
        except exjax.InputError:
            assert self.is_damaged
            assert read_directory(self.workdir) == contents_before
        else:
            assert summary["seeds"] == list(range(self.seed_count))
            assert_correct_summary(summary, self.reference_rows, self.steps)
            self.finished_summary = summary

    @rule(write_index=st.integers(0, 60), extends=st.booleans(), adds_seed=st.booleans())
    def kill_run(self, write_index, extends, adds_seed):
        with kill_at_write(write_index):
            self.run_command(extends, adds_seed)
        directory = RunDirectory(self.workdir)
        if summary := directory.read_summary():
            assert_correct_summary(summary, self.reference_rows, directory.read_config()["steps"])
            self.finished_summary = summary

    @precondition(lambda self: self.workdir.exists())
    @rule(name=st.sampled_from(["run[1]", "lr=[0.1,0.2]", "a b%20*"]))
    def move_directory(self, name):
        self.workdir = self.workdir.rename(
            Path(tempfile.mkdtemp(dir=self.workdir.parents[1])) / name
        )

    @precondition(lambda self: self.saved_steps)
    @rule(damage=st.sampled_from(["delete", "truncate", "flip"]), percent=st.integers(0, 99))
    def damage_each_file(self, damage, percent):
        """Loads and extends a copy of the run with one damaged file, for each kind of file."""
        seed = min(self.saved_steps)
        names = ["d/*", "manifest.ocdbt", "_METADATA", "checksums.json"]
        patterns = [f"checkpoints/seed_{seed}/{self.saved_steps[seed]}/{name}" for name in names]
        if damage != "flip":  # Text files have no checksum, since users may edit them.
            patterns += ["metrics.csv", "config.json", "manifest.json"]
        for pattern in patterns:
            damaged = copy.copy(self)
            damaged.is_damaged, damaged.saved_steps = True, dict(self.saved_steps)
            damaged.workdir = Path(tempfile.mkdtemp(dir=self.workdir.parents[1])) / "run"
            shutil.copytree(self.workdir, damaged.workdir)
            path = max(damaged.workdir.glob(pattern), key=lambda path: path.stat().st_size)
            content = bytearray(path.read_bytes())
            offset = len(content) * percent // 100
            content[offset] ^= 1
            path.write_bytes(content if damage == "flip" else content[:offset])
            if damage == "delete":
                path.unlink()
            damaged.check_loaded_state()
            damaged.run_command(extends=True, adds_seed=False)
            damaged.check_finished_result_exists()

    @precondition(lambda self: self.saved_steps)
    @rule(overrides=st.sampled_from([{"capacity": 50}, {"steps": 0}, {"seeds": (9,)}]))
    def run_refused_command(self, overrides):
        assert_refused(self.create_config(**overrides), self.workdir, ".")

    @invariant()
    def check_finished_result_exists(self):
        if self.finished_summary is not None:
            paths = self.workdir.glob("*summary.json")
            assert self.finished_summary in [json.loads(path.read_text()) for path in paths]

    @invariant()
    def check_loaded_state(self):
        for seed in range(self.seed_count):
            try:
                loaded_run = exjax.load(self.workdir, seed)
                buffer = loaded_run.buffer
            except exjax.InputError:
                assert self.is_damaged or seed not in self.saved_steps
                continue
            assert self.is_damaged or loaded_run.step >= self.saved_steps.get(seed, 0)
            self.saved_steps[seed], reference = loaded_run.step, self.reference_states[seed]
            expected_weights = reference.state["weights"] - (MAX_STEPS - loaded_run.step)
            np.testing.assert_array_equal(loaded_run.state["weights"], expected_weights)
            actions = (
                np.asarray(b.steps.action)[:, : loaded_run.step] for b in (buffer, reference.buffer)
            )
            np.testing.assert_array_equal(*actions)


def test_no_sequence_loses_a_result_or_loads_a_wrong_state(reference_run, tmp_path):
    run_state_machine_as_test(
        lambda: RunDirectoryMachine(tmp_path, reference_run),
        settings=settings(max_examples=10, stateful_step_count=8),
    )


@pytest.mark.slow
def test_an_extension_survives_a_kill_at_every_write(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr("exjax.analysis.run_figures.draw_figures", lambda run: None)
    for write_index in itertools.count():
        machine = RunDirectoryMachine(tmp_path, reference_run)
        machine.run_command(extends=False, adds_seed=False)
        machine.check_loaded_state()
        with kill_at_write(write_index):
            exjax.run(machine.create_config(steps=8), machine.workdir, False)
            break
        machine.check_loaded_state()
        assert any(machine.workdir.glob("*summary.json"))
        machine.run_command(extends=True, adds_seed=False)
    assert write_index > 10
