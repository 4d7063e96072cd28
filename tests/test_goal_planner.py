"""Goal-conditioned planning from the data of an exploration run."""

import h5py
import jax
import numpy as np
import pytest
from helpers import make_small_config, write_experiment
from PIL import Image
from scipy import stats
from test_planning import make_planner_config

import exjax
from exjax.runs.storage.run_directory import RunDirectory
from exjax.sage import feasibility
from exjax.training.evaluation import EVALUATION_STREAM, run_evaluation_episodes
from exjax.training.offline import annotate_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explore_then_plan")
    (maze := directory / "maze.txt").write_text("S#.\n...")
    overrides = {"inputs__quantiles": 4, "scorer__encoder__width": 4, "eval_episodes": 1}
    stages = {
        "explore": {"maze": make_small_config(env=f"maze:{maze}", reward__name="random")},
        "plan": {
            "maze": make_planner_config("goal_planner", dataset="sweep:explore/maze", **overrides)
        },
    }
    exjax.sweep(
        write_experiment(directory, stages), directory, {"episode_length": 30}, progress=False
    )
    maze.unlink()  # The runs store their own copy.
    return directory / "plan" / "maze"


def test_ablation_effects_equal_metric_differences(run):
    metrics = {
        name: value for name, (value,) in RunDirectory(run).read_summary()["metrics"].items()
    }
    for part in ("gate", "distance"):
        gain = metrics["goals_reached"] - metrics[f"goals_reached_no_{part}"]
        assert metrics[f"effect_of_{part}"] == pytest.approx(gain, abs=1e-3)
    assert 0 < metrics["plans_through_walls"] < 1


def test_goals_reached_counts_episodes_within_goal_radius(run):
    loaded = exjax.load(run)
    episodes = jax.jit(
        lambda: run_evaluation_episodes(loaded.env, loaded.agent, loaded.state, loaded.key, 1)
    )()
    distances = np.linalg.norm(episodes.next_obs - episodes.episode_extras["goal"], axis=-1)
    expected = (distances <= 0.5).any(0).sum()
    assert 0 < expected < distances.shape[1]
    assert RunDirectory(run).read_summary()["metrics"]["goals_reached"] == pytest.approx([expected])


def test_auroc_matches_mann_whitney_on_held_out_windows(run):
    loaded = exjax.load(run)
    agent, state, spec = loaded.agent, loaded.state, loaded.env.spec
    data = annotate_dataset(agent, exjax.load_dataset(loaded.config["dataset"], loaded.env), spec)
    draw_key, test_key = jax.random.split(jax.random.fold_in(loaded.key, EVALUATION_STREAM + 1))

    @jax.jit
    def compute_errors():
        stride, features = agent.get_stride(spec), agent._make_energy_feature_fn(state.inputs)
        clean, donors = agent.energy.sample_held_out(
            data.buffer, data.annotations.splits, stride, draw_key
        )
        clean = clean._replace(states=agent.inputs.scale(state.inputs, clean.states))
        swapped, changed = feasibility.perturb_windows(clean, donors, test_key)["swap"]
        return [agent.energy.errors(state.energy, features, x) for x in (swapped, clean)], changed

    errors, changed = jax.device_get(compute_errors())
    expected = stats.mannwhitneyu(*(x[changed] for x in errors)).statistic / changed.sum() ** 2
    assert RunDirectory(run).read_summary()["metrics"]["auroc"] == pytest.approx(
        [expected], abs=2e-3
    )


def test_rollout_writes_goal_plans_and_video(run, tmp_path):
    loaded, start = exjax.load(run), np.zeros(2)
    first, second = (loaded.pursue([2, 0]) for _ in range(2))
    actions = [first(start) for _ in range(2)]
    np.testing.assert_array_equal(actions[0], second(start))
    assert not np.array_equal(*actions)

    exjax.rollout(
        run, tmp_path / "rollout.h5", episodes=1, goal=(2, 0), video=tmp_path / "rollout.gif"
    )
    with h5py.File(tmp_path / "rollout.h5") as file:
        np.testing.assert_array_equal(np.unique(file["infos/goal"], axis=0), [[2, 0]])
        np.testing.assert_allclose(file["infos/plan"][:, 0], file["observations"], atol=1e-5)
    assert Image.open(tmp_path / "rollout.gif").n_frames > 20
