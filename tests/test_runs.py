import json
import os
import shutil
import signal
import subprocess
import sys

import h5py
import jax
import numpy as np
import pytest
from helpers import (
    assert_identical,
    build_command,
    format_flags,
    load_loop_state,
    make_small_config,
    run_command,
    wait_until,
)

import exjax
from exjax.cli import main
from exjax.runs.storage import array_store
from exjax.runs.storage.metrics_logger import MetricsLogger
from exjax.runs.storage.run_directory import RunDirectory


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def assert_same_run(first, second, seeds):
    assert (first / "metrics.csv").read_text() == (second / "metrics.csv").read_text()
    assert (first / "summary.json").read_text() == (second / "summary.json").read_text()
    for seed in seeds:
        assert_identical(load_loop_state(first, seed), load_loop_state(second, seed))


def test_run_writes_metrics_summary_figures_and_checkpoints(finished_run):
    summary, rows = (
        RunDirectory(finished_run).read_summary(),
        RunDirectory(finished_run).read_rows(),
    )
    assert [(row["seed"], row["step"]) for row in rows] == [
        (s, t) for s in (0, 1) for t in (100, 200, 300, 400)
    ]
    assert summary == {
        "seeds": [0, 1],
        "metrics": {name: [rows[3][name], rows[7][name]] for name in ("bins", "coverage")},
    }
    assert rows[3]["coverage"] != rows[7]["coverage"]
    figures = {path.name for path in (finished_run / "figures").iterdir()}
    assert figures == {"coverage.png", "intrinsic_reward.png", "visits.png"}
    assert b"coverage" in next((finished_run / "tensorboard" / "seed_1").iterdir()).read_bytes()
    assert exjax.load(finished_run, 1).buffer.step_count.sum() == 400


def test_extended_run_is_identical_to_uninterrupted_run(finished_run, tmp_path):
    exjax.run(make_small_config(seeds=1, steps=200, save_seconds=0), tmp_path, False)
    (foreign_file := tmp_path / "checkpoints" / "seed_1" / ".DS_Store").touch()
    exjax.run(make_small_config(seeds=(0, 1)), tmp_path, False)
    assert_same_run(finished_run, tmp_path, (0, 1))
    assert foreign_file.exists()


def test_rerun_from_config_json_is_identical(finished_run, tmp_path, capsys):
    assert main(["run", str(finished_run / "config.json"), "--workdir", str(tmp_path)]) == 0
    assert_same_run(finished_run, tmp_path, (0, 1))
    _, coverage, figures = capsys.readouterr().out.splitlines()
    assert coverage.startswith("coverage: 0.")
    assert figures.endswith(f"{tmp_path}/figures")


def test_run_resumes_identically_after_sigterm_and_sigkill(tmp_path):
    """A subprocess on two devices gets SIGTERM, then SIGKILL. This process resumes the run."""
    interrupted_workdir, directory = tmp_path / "stopped", RunDirectory(tmp_path / "stopped")
    devices = {"JAX_NUM_CPU_DEVICES": "2"}

    def start_process(**overrides):
        command = build_command(
            "run",
            "exdm_maze",
            "--workdir",
            interrupted_workdir,
            "--quiet",
            *format_flags(steps=10**8, **overrides),
        )
        return subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | devices
        )

    process = start_process(save_seconds=1000)
    wait_until(lambda: len(directory.read_rows()) > 2, process)
    with pytest.raises(exjax.InputError, match="in use by another process"):
        exjax.run(make_small_config(steps=10**8), interrupted_workdir, False)
    process.send_signal(signal.SIGTERM)
    assert "stopped and saved" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    first_step = directory.get_checkpoints(0).get_latest_step()
    assert first_step >= directory.read_rows()[-1]["step"]

    process = start_process(save_seconds=0)
    wait_until(lambda: directory.get_checkpoints(0).get_latest_step() > first_step + 200, process)
    wait_until(
        lambda: any("tmp" in path.name for path in directory.get_checkpoints(0).path.iterdir()),
        process,
    )
    process.kill()
    process.communicate()
    with (interrupted_workdir / "metrics.csv").open("a") as log:
        log.write("0,1")

    steps = (int(directory.read_rows()[-1]["step"]) // 100 + 3) * 100
    for workdir in (interrupted_workdir, tmp_path / "uninterrupted"):
        exjax.run(make_small_config(steps=steps), workdir, False)
    assert_same_run(interrupted_workdir, tmp_path / "uninterrupted", [0])


def test_sigint_saves_checkpoint_and_restores_handler(tmp_path, monkeypatch):
    monkeypatch.setattr(MetricsLogger, "write_row", lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="saved"):
        exjax.run(make_small_config(), tmp_path, False)
    assert exjax.load(tmp_path).step == 100
    assert signal.getsignal(signal.SIGINT) is handler


def test_failed_save_is_reported_and_keeps_previous_checkpoint(run, monkeypatch, capsys):
    def simulate_full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    before = load_loop_state(run, 0)
    monkeypatch.setattr(array_store.ocp.Checkpointer, "save", simulate_full_disk)
    flags = format_flags(seeds="0,1", steps=800)
    assert main(["run", "exdm_maze", "--workdir", str(run), "--quiet", *flags]) == 1
    assert "No space left" in capsys.readouterr().err
    assert_identical(before, load_loop_state(run, 0))
    assert not (run / "summary.json").exists()
    assert json.loads((run / "previous_summary.json").read_text())["seeds"] == [0, 1]


def test_diverged_seed_is_reported_and_excluded_from_summary(tmp_path):
    with pytest.raises(exjax.RunError, match="seed 0 failed: training diverged"):
        exjax.run(make_small_config(agent__learning_rate=1e30), tmp_path, False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["seeds"], list(summary["failed"])) == ([], ["0"])


def test_vmapped_seeds_match_separate_seeds(finished_run, tmp_path):
    exjax.run(make_small_config(seeds=(0, 1), group_size=2, steps=200), tmp_path, False)
    summary = exjax.run(make_small_config(seeds=(0, 1), group_size=2), tmp_path, False)
    expected = RunDirectory(finished_run).read_summary()["metrics"]["coverage"]
    assert summary["metrics"]["coverage"] == pytest.approx(expected, abs=1e-3)


def test_evaluating_and_logging_do_not_change_training(tmp_path):
    (maze_path := tmp_path / "maze.txt").write_text("SG")
    config = make_small_config(env=f"maze:{maze_path}")
    sparse_summary = exjax.run(config, tmp_path / "sparse", False)
    dense_summary = exjax.run(
        config | {"eval_every": 60, "log_every": 30}, tmp_path / "dense", False
    )
    assert_identical(exjax.load(tmp_path / "sparse").state, exjax.load(tmp_path / "dense").state)
    assert sparse_summary["metrics"].items() <= dense_summary["metrics"].items()
    assert sum("return" in row for row in RunDirectory(tmp_path / "dense").read_rows()) == 7

    maze_path.write_text("S.G")
    with pytest.raises(exjax.InputError, match="its maze file has changed"):
        exjax.run(config, tmp_path / "sparse", False)


def test_loaded_policy_accepts_single_and_batched_observations(finished_run):
    loaded_run, obs = exjax.load(finished_run), np.random.default_rng(0).normal(size=(32, 2))
    np.testing.assert_allclose(loaded_run.act(obs)[5], loaded_run.act(obs[5]), atol=1e-6)
    assert not np.allclose(loaded_run.act(obs), loaded_run.act(obs, jax.random.key(0)))
    with pytest.raises(exjax.InputError, match="have 2 entries"):
        loaded_run.act(np.zeros(3))
    with pytest.raises(exjax.InputError, match=r"no checkpoint of seed 5; it has \[0, 1\]"):
        exjax.load(finished_run, 5)


def test_random_actions_are_uniform(tmp_path):
    exjax.run(make_small_config(reward__name="random", steps=2000), tmp_path, False)
    actions = np.sort(exjax.load(tmp_path).buffer.steps.action[:, 100:].ravel())
    np.testing.assert_allclose(actions, np.linspace(-1, 1, len(actions)), atol=0.06)


@pytest.mark.parametrize("source", ["export", "run", "random"])
def test_export_and_rollout_write_valid_transitions(finished_run, tmp_path, source, monkeypatch):
    monkeypatch.setattr("exjax.commands.rollout.ROLLOUT_ROWS", 100)
    output_path, rows = (
        tmp_path / "new" / "steps.h5",
        {"export": 400, "run": 7 * 20, "random": 7 * 50},
    )
    arguments = {
        "export": ["export", str(finished_run), "--seed", "1"],
        "run": ["rollout", str(finished_run), "--episodes", "7"],
        "random": ["rollout", "random", "--env", "maze:square_a", "--episodes", "7"],
    }[source] + ["--out", str(output_path)]
    assert main(arguments) == 0
    with h5py.File(output_path) as file:
        data = {name: file[name][:] for name in file}
    assert {len(column) for column in data.values()} == {rows[source]}
    move = jax.vmap(exjax.make_env("maze:square_a").walls.move_point)
    np.testing.assert_allclose(
        move(data["observations"], data["actions"]), data["next_observations"], atol=1e-6
    )
    starts = data["observations"][np.roll(data["timeouts"], 1)]
    assert len(np.unique(starts, axis=0)) == (20 if source == "export" else 7)
    assert np.abs(starts).max() < 0.5

    original_bytes = output_path.read_bytes()
    assert main(arguments) == 2
    assert output_path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"discount": 0.5}, "different experiment: discount is 0.9 there and 0.5 here"),
        ({"steps": 200}, "is at step 400, past steps=200"),
        ({"seeds": 0}, "also holds seed 1"),
    ],
)
def test_run_rejects_directory_of_different_experiment(run, overrides, message):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(exjax.InputError, match=message):
        exjax.run(make_small_config(**{"seeds": (0, 1)} | overrides), run, False)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_run_rejects_directory_with_foreign_metrics(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(exjax.InputError, match="is not a run"):
        exjax.run(make_small_config(), tmp_path, False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_list_command_does_not_import_jax():
    code = "import sys, exjax.cli; exjax.cli.main(['list']); assert 'jax' not in sys.modules"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"exdm_maze", "exdm", "ddpg", "maze:square_large"} <= set(result.stdout.split())
    assert run_command("--help").returncode == 0
