"""The runs in tests/stored, which earlier versions wrote and which must never be regenerated."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, load_loop_state, slow

import exjax
from exjax.runs.pretrained_checkpoint import PretrainedCheckpoint
from exjax.utils.tree_utils import is_all_finite


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_stored_run_loads_and_resumes(name, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / name, tmp_path / "run")
    assert is_all_finite(load_loop_state(run, 0))
    loaded_run = exjax.load(run)
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(loaded_run.act(expected["obs"]), expected["actions"], atol=1e-5)
    assert exjax.export(run, tmp_path / "steps.h5") == 200
    config = exjax.load_config(run / "config.json")
    config.steps = 400
    assert exjax.run(config, run, False)["metrics"]["coverage"][0] > expected["coverage"]


@pytest.mark.parametrize("kind", ["pretrained", "gaussian", "diffusion"])
def test_format_1_pretraining_and_finetuning_runs_load(kind):
    run = ROOT / "tests" / "stored" / f"format_1_{kind}"
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(exjax.load(run).act(expected["obs"]), expected["actions"], atol=1e-3)
    assert load_loop_state(run, 0).buffer.step_count.sum() == 200
    if kind == "pretrained":
        assert PretrainedCheckpoint(str(run), 100).load(0).learner.actor.model.params


@pytest.mark.parametrize(
    "kind", ["tldr", "metra", "offline", "planner", slow("goal_planner"), slow("pixels")]
)
def test_format_1_goal_and_offline_runs_load(kind):
    run = ROOT / "tests" / "stored" / f"format_1_{kind}"
    loaded_run, expected = exjax.load(run), json.loads((run / "expected.json").read_text())
    obs, carry = np.arange(loaded_run.env.spec.obs_size) % 7 + 1.0, None
    if kind == "goal_planner":
        with pytest.raises(exjax.InputError, match="needs a goal"):
            loaded_run.act(obs)
        # The expected actions are those of this carry, whose goal is the origin.
        carry = loaded_run.agent.begin_episode(loaded_run.state, None, loaded_run.key)
    actions = loaded_run.act(obs, carry=carry)
    np.testing.assert_allclose(actions, expected["actions"], atol=2e-3)
    assert is_all_finite(load_loop_state(run, 0))


def test_format_1_run_without_visit_counts_recomputes_them_and_resumes(tmp_path):
    pytest.importorskip("mujoco")
    run = shutil.copytree(ROOT / "tests" / "stored" / "format_1_open_ground", tmp_path / "run")
    assert exjax.load(run).visits.sum() == 200
    config = exjax.load_config(run / "config.json")
    config.steps = 240
    metrics = exjax.run(config, run, False)["metrics"]
    visits = exjax.load(run).visits
    assert visits.sum() == 240 + 4  # Each environment also began an episode.
    assert metrics["bins"] == [np.count_nonzero(visits)]
