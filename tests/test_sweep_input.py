"""A rejected sweep modifies no file."""

import shutil

import pytest
from helpers import make_small_config, write_experiment

import exjax
from exjax.runs.storage.run_directory import SweepDirectory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def finished_sweep(tmp_path, finished_run):
    """Returns the experiment file and the workdir."""
    path, workdir = (
        write_experiment(tmp_path, {"s": {"done": make_small_config(seeds=(0, 1))}}),
        tmp_path / "out",
    )
    shutil.copytree(finished_run, workdir / "s" / "done")
    exjax.sweep(path, workdir, progress=False)
    return path, workdir


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stpes": 800}, "did you mean 'steps'"),
        ({"agent.learning_rate": 0.5}, "different experiment"),
        ({"reward.rnd.width": 8}, "no effect on any run"),
    ],
)
def test_invalid_override_leaves_finished_sweep_unchanged(finished_sweep, overrides, message):
    path, workdir = finished_sweep
    expected = read_files(workdir)
    with pytest.raises(exjax.InputError, match=message):
        exjax.sweep(path, workdir, overrides, progress=False)
    assert read_files(workdir) == expected


def test_finished_run_is_not_recorded_as_failed(finished_sweep, tmp_path):
    _, workdir = finished_sweep
    path = write_experiment(tmp_path, {"s": {"done": make_small_config(stpes=1)}})
    with pytest.raises(exjax.RunError, match="unknown setting"):
        exjax.sweep(path, workdir, progress=False)
    assert SweepDirectory(workdir).read_errors() == {"s/done": None}


def test_sweep_accepts_override_read_by_only_some_runs(tmp_path):
    path = write_experiment(
        tmp_path, {"s": exjax.grid(make_small_config(), {"reward.name": ["exdm", "rnd"]})}
    )
    overrides = {"reward.shared.width": 4, "agent.ddpg.learning_rate": 0.5}
    exdm, rnd = exjax.sweep(path, tmp_path / "out", overrides, dry_run=True)
    assert exdm.run.experiment.agent.learner.learning_rate == 0.5
    assert rnd.run.experiment.agent.reward.width == 4


@pytest.mark.parametrize("text", ['{"method": "bayes"}', '{"runs": {"a": 1}}', "[]", "a: 1"])
def test_sweep_rejects_foreign_sweep_json(tmp_path, text):
    path = write_experiment(tmp_path, {"s": {"run": make_small_config()}})
    (tmp_path / "sweep.json").write_text(text)
    expected = read_files(tmp_path)
    with pytest.raises(exjax.InputError, match=r"sweep\.json"):
        exjax.sweep(path, tmp_path, progress=False)
    assert read_files(tmp_path) == expected
