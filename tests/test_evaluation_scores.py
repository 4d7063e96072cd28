"""The scores of an evaluation, and the settings that it uses."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import StepCounterEnv

import exjax
from exjax.analysis import plots
from exjax.data.buffer import Transition
from exjax.envs.coverage import CoverageGrid
from exjax.envs.maze.thin_wall_maze import Maze
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training import episode_metrics


def make_episodes(unstable_count):
    """Three episodes of 20 steps at -1 a step. The first `unstable_count` fail at step 5."""
    valid = jnp.ones((20, 3), bool).at[4:, :unstable_count].set(False)
    done = (~valid).at[-1].set(True)
    return Transition(None, None, jnp.where(valid, -1.0, jnp.nan), None, None, done, valid, {}, {})


@pytest.mark.parametrize(("unstable_count", "expected"), [(0, -20), (1, np.nan), (3, np.nan)])
def test_return_is_nan_if_any_episode_is_unstable(unstable_count, expected):
    scores = jax.jit(
        lambda transitions: episode_metrics.compute_episode_metrics(StepCounterEnv(), transitions)
    )(make_episodes(unstable_count))
    np.testing.assert_equal(
        jax.tree.map(float, scores), {"return": expected, "unstable_episodes": unstable_count}
    )


@pytest.mark.parametrize("unstable_counts", [(1, 0), (0, 1)])
def test_ablation_effect_is_nan_if_either_evaluation_is_unstable(unstable_counts):
    scores = episode_metrics.compare_ablation(
        StepCounterEnv(), "gate", *map(make_episodes, unstable_counts)
    )
    assert all(np.isnan(scores[f"effect_of_gate{suffix}"]) for suffix in ("", "_low", "_high"))
    assert scores["unstable_episodes_no_gate"] == unstable_counts[1]
    np.testing.assert_equal(float(scores["return_no_gate"]), np.nan if unstable_counts[1] else -20)


def test_eval_omits_scores_of_unstable_episodes(pretrained, monkeypatch, capsys):
    def step_to_nan(self, state, action, step=Maze.step):
        state, outcome = step(self, state, action)
        return state, outcome._replace(obs=outcome.obs * jnp.nan)

    monkeypatch.setattr(Maze, "step", step_to_nan)
    summary = exjax.evaluate(pretrained, {"eval_episodes": 3}, seed=0)
    assert summary["metrics"] == {"unstable_episodes": [3]}
    assert "3 episodes became unstable" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "rollout"])
def test_eval_and_rollout_use_run_precision(finished_run, tmp_path, monkeypatch, command):
    run = RunDirectory(shutil.copytree(finished_run, tmp_path / "run"))
    run.write_config(run.read_config() | {"precision": "high"})
    precisions = set()

    def record_precision(self, state, action, step=Maze.step):
        precisions.add(jax.config.jax_default_matmul_precision)
        return step(self, state, action)

    monkeypatch.setattr(Maze, "step", record_precision)
    monkeypatch.setattr("exjax.utils.backend.is_cpu_backend", lambda: False)
    if command == "eval":
        exjax.evaluate(run.path, seed=0)
    else:
        exjax.rollout(run.path, tmp_path / "steps.h5")
    assert "high" in precisions


@pytest.mark.parametrize("episode_count", [10**8, 2**31 - 1])
def test_eval_rejects_episode_count_that_exceeds_memory(finished_run, monkeypatch, episode_count):
    monkeypatch.setattr("exjax.training.memory_estimate.get_available_bytes", lambda: 2**34)
    with pytest.raises(exjax.InputError, match=f"eval_episodes={episode_count} needs about"):
        exjax.evaluate(finished_run, {"eval_episodes": episode_count})


def test_eval_reports_run_directory_of_untrusted_method(finished_run, tmp_path):
    config_path = shutil.copytree(finished_run, tmp_path / "run") / "config.json"
    (source_path := tmp_path / "method.py").write_text("")
    config = json.loads(config_path.read_text()) | {"method": f"{source_path}:Method"}
    config_path.write_text(json.dumps(config))
    with pytest.raises(exjax.InputError, match=re.escape(f"exjax allow {config_path.parent}")):
        exjax.evaluate(config_path.parent)


def test_bin_scores_can_be_traced_and_count_only_reachable_bins():
    bins = CoverageGrid.from_cells(np.array([[True, True], [True, False]]), (0, 0), 1.0)
    visits = np.array([[5, 0], [1, 2]])
    for compute_scores in (bins.scores, jax.jit(bins.scores)):
        scores = jax.tree.map(float, compute_scores(visits))
        assert scores == pytest.approx({"coverage": 2 / 3, "bins": 2})


@pytest.mark.parametrize("visited_count", [0, 3])
def test_unbounded_environment_has_bins_and_no_coverage(visited_count):
    env, visits = StepCounterEnv(), np.zeros((4, 4), int)
    env.bins, visits[0, :visited_count] = CoverageGrid.from_bounds((2, 2), 1.0), 7
    assert env.bins.scores(visits) == {"bins": visited_count}
    figure = plots.plot_visits([("seed 0", env, visits)])
    assert figure.axes[0].get_title() == f"seed 0: {visited_count} bins"
