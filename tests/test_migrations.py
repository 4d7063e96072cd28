"""Runs of format 1, read and extended under the current names."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, assert_identical, read_directory

import exjax
from exjax.agents.explorer import Explorer
from exjax.rewards.exdm import ExDM
from exjax.runs.config.experiment import build_experiment, load_experiment
from exjax.runs.config.loading import flatten_config, with_overrides
from exjax.runs.run import Run
from exjax.runs.storage.checkpoints import CHECKSUMS_FILE, CheckpointStore
from exjax.runs.storage.metrics_logger import read_rows, write_rows
from exjax.runs.storage.migrations import migrate_config
from exjax.runs.storage.run_directory import RECORD_KEYS, RunDirectory

STORED = ROOT / "tests" / "stored"
FORMAT_1_RUNS = sorted(path.name for path in STORED.glob("format_1*"))
FORMAT_1_SCORES = {
    "normalized_score": 1.0,
    "normalized_score_d4rl": 2.0,
    "normalized_score_no_gate": 3.0,
    "normalized_score_d4rl_no_gate": 4.0,
}
CURRENT_SCORES = {
    "normalized_score_first_hit": 1.0,
    "normalized_score": 2.0,
    "normalized_score_first_hit_no_gate": 3.0,
    "normalized_score_no_gate": 4.0,
}


@pytest.fixture
def maze2d_run(tmp_path):
    """The stored run's two scores are equal, so this copy gets distinct ones."""
    directory = RunDirectory(shutil.copytree(STORED / "format_1_offline", tmp_path / "run"))
    write_rows(directory.path / "metrics.csv", [{"seed": 0, "step": 10} | FORMAT_1_SCORES])
    directory.write_summary({"seeds": [0], "metrics": {k: [v] for k, v in FORMAT_1_SCORES.items()}})
    return directory


def test_maze2d_scores_are_read_under_the_current_names(maze2d_run):
    contents_before = read_directory(maze2d_run.path)
    assert maze2d_run.read_rows() == [{"seed": 0, "step": 10} | CURRENT_SCORES]
    assert maze2d_run.read_summary()["metrics"] == {k: [v] for k, v in CURRENT_SCORES.items()}
    assert read_directory(maze2d_run.path) == contents_before


def test_migration_is_applied_once_even_if_interrupted(maze2d_run, monkeypatch):
    def open_run():
        config = exjax.load_config(maze2d_run.path / "config.json")
        run = Run(build_experiment(with_overrides(config, {"label": "new"})), maze2d_run.path)
        with run.open_directory({}):
            run.write_summary()

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_config", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            open_run()
    open_run()
    assert json.loads((maze2d_run.path / "config.json").read_text())["format_version"] == 2
    assert read_rows(maze2d_run.path / "metrics.csv") == [{"seed": 0, "step": 10} | CURRENT_SCORES]
    assert maze2d_run.read_summary()["metrics"] == {k: [v] for k, v in CURRENT_SCORES.items()}


@pytest.mark.parametrize(("kind", "has_coverage"), [("pixels", False), ("tldr", True)])
def test_only_bounded_environments_keep_coverage(kind, has_coverage):
    directory = RunDirectory(STORED / f"format_1_{kind}")
    for metrics in (directory.read_rows()[-1], directory.read_summary()["metrics"]):
        assert ("coverage" in metrics, "bins" in metrics) == (has_coverage, True)


@pytest.mark.parametrize("name", FORMAT_1_RUNS)
def test_stored_config_has_no_old_key_and_builds(name):
    directory = RunDirectory(STORED / name)
    record = json.loads((directory.path / "config.json").read_text())
    old_values = flatten_config({k: v for k, v in record.items() if k not in RECORD_KEYS})
    values = flatten_config(directory.read_config())
    assert len(values.keys() - {"sum_contact_margins"}) == len(old_values)
    # The resolved config has only current keys.
    assert values.keys() <= flatten_config(load_experiment(directory).config).keys()


def test_renamed_setting_keeps_its_value_and_applies_to_its_method_only():
    config = {"method": "tldr", "candidates": 7, "reward": {"name": "rnd", "at": "first"}}
    expected = {"method": "tldr", "goal_candidate_count": 7}
    assert migrate_config(config, 1) == expected | {
        "reward": {"name": "rnd", "reward_state": "obs"}
    }
    assert migrate_config(config, 2) == config
    assert migrate_config(config | {"method": "planner"}, 1)["candidates"] == 7


def copy_format_1_run(name, tmp_path, overrides):
    """Returns a copy of a stored run with `overrides` in its config, and allows its code."""
    workdir = shutil.copytree(STORED / name, tmp_path / "run")
    record = json.loads((workdir / "config.json").read_text())
    (workdir / "config.json").write_text(json.dumps(with_overrides(record, overrides)))
    exjax.allow_code(workdir)
    return workdir


class ExDMSubclass(ExDM):
    """It inherits every renamed setting of `ExDM`."""


class ExDMWithShape(ExDM):
    shape: str = "own"  # Also the format 1 key of `reward_transform`.


class ExplorerWithCandidates(Explorer):
    candidates: int = 1  # Also the format 1 key of TLDR's `goal_candidate_count`.


def test_settings_that_a_user_class_inherits_are_renamed(tmp_path):
    overrides = {"reward.name": f"{__name__}:ExDMSubclass", "reward.at": "first"}
    workdir = copy_format_1_run("format_1", tmp_path, overrides)
    reward = exjax.load(workdir).agent.reward
    assert (type(reward), reward.reward_state, reward.exponent_scale) == (ExDMSubclass, "obs", 2)
    config = with_overrides(exjax.load_config(workdir / "config.json"), {"label": "new"})
    assert exjax.run(config, workdir, False)["seeds"] == [0]


def test_user_setting_with_a_renamed_key_is_not_renamed(tmp_path):
    overrides = {"method": f"{__name__}:ExplorerWithCandidates", "candidates": 7}
    overrides |= {"reward.name": f"{__name__}:ExDMWithShape", "reward.shape": "round"}
    agent = exjax.load(copy_format_1_run("format_1", tmp_path, overrides)).agent
    assert (agent.candidates, agent.reward.shape) == (7, "round")


def write_format_1_checkpoint(directory, tree):
    CheckpointStore(directory).save(1, tree)
    (directory / "1" / CHECKSUMS_FILE).unlink()


def test_user_state_field_with_a_renamed_name_loads(tmp_path):
    weights = np.arange(3, dtype=np.float32)
    stored = {"fit": {"adam": weights}, "learner": {"fit": weights + 1}}
    write_format_1_checkpoint(tmp_path, {"agent": stored})
    expected = {"fit": {"optimizer_state": weights}, "learner": {"train_state": weights + 1}}
    assert_identical(CheckpointStore(tmp_path).load(1, expected, "agent", strict=True), expected)


def test_state_fields_with_an_old_and_its_new_name_stay_distinct(tmp_path):
    expected = {"fit": np.zeros(2, np.float32), "train_state": np.ones(2, np.float32)}
    write_format_1_checkpoint(tmp_path, expected)
    assert_identical(CheckpointStore(tmp_path).load(1, expected), expected)
