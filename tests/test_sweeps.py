"""Sweeps, the shipped experiment files, and integrations."""

import re
import subprocess
import time

import pytest
from helpers import (
    ROOT,
    SMALL_OVERRIDES,
    assert_identical,
    build_command,
    format_flags,
    load_loop_state,
    make_small_config,
    slow,
    write_experiment,
)

import exjax
from exjax.cli import main
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import call_file
from exjax.runs.storage.run_directory import RunDirectory
from exjax.utils import registry


@pytest.mark.slow
def test_resumed_sweep_matches_uninterrupted_sweep(tmp_path):
    rates = {"agent.learning_rate": [1e-3, 2e-3, 3e-3]}
    runs = exjax.grid(
        make_small_config(), rates, seeds=(0, 1), steps=1200, save_seconds=0, log_every=400
    )
    path = write_experiment(tmp_path, {"rates": runs})
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    process = subprocess.Popen(build_command("sweep", path, "--workdir", killed, "--quiet"))
    first, second, last = (RunDirectory(killed / "rates" / name) for name in runs)
    while not (first.read_summary() and second.get_checkpoints(1).get_latest_step()):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert last.read_summary() is None
    assert any("unfinished" in note for note in exjax.report(killed).notes)

    finished_at = (first.path / "summary.json").stat().st_mtime_ns
    exjax.sweep(path, killed, progress=False)
    exjax.sweep(path, uninterrupted, {"save_seconds": 100}, progress=False)
    assert (first.path / "summary.json").stat().st_mtime_ns == finished_at
    for name in runs:
        assert (
            RunDirectory(killed / "rates" / name).read_rows()
            == RunDirectory(uninterrupted / "rates" / name).read_rows()
        )
        assert_identical(
            *(load_loop_state(root / "rates" / name, 1) for root in (killed, uninterrupted))
        )


def test_hyperparameters_are_vmapped_with_seeds(tmp_path, finished_run):
    rates = {"agent.learning_rate": [1e30, 1e-3]}
    path = write_experiment(
        tmp_path, {"s": exjax.grid(make_small_config(), rates, seeds=1, group_size=2)}
    )
    with pytest.raises(exjax.RunError, match=r"1 of 2 runs failed.*diverged"):
        exjax.sweep(path, tmp_path, progress=False)
    mapped = RunDirectory(tmp_path / "s" / "agent.learning_rate=0.001").read_rows()[1]
    # An early row, since the learned policy's actions amplify rounding errors.
    assert mapped == pytest.approx(RunDirectory(finished_run).read_rows()[5], rel=1e-3)


def test_failed_run_blocks_only_its_dependents(tmp_path, capsys):
    stages = {
        "first": {"typo": make_small_config(stepz=1), "good": make_small_config()},
        "second": {
            "orphan": make_small_config(label="sweep:first/typo"),
            "dependent": make_small_config(label="sweep:first/good"),
        },
    }
    workdir = tmp_path / "out"
    assert (
        main(
            ["sweep", str(write_experiment(tmp_path, stages)), "--workdir", str(workdir), "--quiet"]
        )
        == 1
    )
    error = capsys.readouterr().err.splitlines()[-1]
    assert re.search("2 of 4 runs failed.*first/typo: unknown setting.*needs first/typo", error)
    assert RunDirectory(workdir / "second" / "dependent").read_config()["label"] == str(
        workdir / "first" / "good"
    )
    assert RunDirectory(workdir / "second" / "dependent").read_summary()["seeds"] == [0]
    assert sum("failed" in note for note in exjax.report(workdir).notes) == 2


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([1], "must return"),
        ({"s": {"../out": {}}}, "names a directory"),
        ({"s": {"a": {"label": "sweep:s/b"}, "b": {}}}, "in no earlier stage"),
    ],
)
def test_sweep_rejects_malformed_experiment(tmp_path, stages, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.sweep(write_experiment(tmp_path, stages), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_dry_run_lists_runs_and_writes_nothing(tmp_path, capsys):
    arguments = ["sweep", "maze_table", "--workdir", str(tmp_path / "out"), "--only", "*-rnd"]
    assert main([*arguments, "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert re.fullmatch(r"explore/square_large-rnd: 0 of 3 seeds done, .* \d+ MiB a seed", lines[0])
    assert not (tmp_path / "out").exists()


VARIANTS = ["explore_then_plan:random", "tldr_ablations:appendix", "urlb_diffusion:ablations"]
VARIANTS += [f"tldr_table:{variant}" for variant in ("ant", "rewards")]
VARIANTS += [f"urlb_{name}:all" for name in ("bodies", "diffusion", "steps", "table")]


@pytest.mark.parametrize(
    "name", [*registry.list_python_files(registry.EXPERIMENTS), *map(slow, VARIANTS)]
)
def test_every_shipped_experiment_builds(name):
    stages = call_file("experiment", name, registry.EXPERIMENTS, "get_stages")
    planned = {}
    for stage, runs in stages.items():
        for run, config in runs.items():
            for key in ("pretrained", "dataset"):
                if source := config.get(key):
                    config[key] = str(ROOT / source.removeprefix("sweep:"))
            planned[ROOT / stage / run] = build_experiment(config, planned)
    built = [repr(experiment.config) for experiment in planned.values()]
    assert len(set(built)) == len(built) > 0


@pytest.mark.slow
def test_every_method_trains_saves_and_loads(tmp_path):
    arguments = ["sweep", "maze_table", "--workdir", str(tmp_path), "--only", "*large*"]
    assert main([*arguments, *format_flags(seeds=0)]) == 0
    runs = list((tmp_path / "explore").iterdir())
    assert len(runs) == 16
    assert all(exjax.rollout(run, run / "steps.h5", episodes=2) == 40 for run in runs)


def test_documented_custom_reward_trains_and_loads(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    source, check = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    line = re.findall(r"```sh\nexjax (run .*?)\n```", page, re.DOTALL)[0].replace("\\\n", "")
    assert len(source.splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_reward.py").write_text(source)
    exec(check, {})
    assert main([*line.split(), *format_flags()]) == 0

    monkeypatch.chdir(ROOT)
    loaded_run = exjax.load(tmp_path / "runs" / "mine")
    assert (
        loaded_run.state.reward.optimizer_state.count
        == (SMALL_OVERRIDES["steps"] - SMALL_OVERRIDES["warmup"]) // 8
    )


def test_metrics_are_logged_to_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    exjax.run(make_small_config(wandb_project="mazes"), tmp_path, False)
    assert b"coverage" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
