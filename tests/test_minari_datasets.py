"""Minari's spaces, environments and reference scores."""

import json
import shutil
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from test_dataset_files import build_offline_experiment

import exjax
from exjax.runs.config import user_code
from exjax.runs.config.experiment import build_experiment
from exjax.runs.datasets import load_seed_dataset

minari = pytest.importorskip("minari")

OBSERVATION_SPACE = spaces.Dict(
    velocity=spaces.Box(-9, 9, (2, 3)),
    gear=spaces.Discrete(3, start=1),
    arm=spaces.Tuple(
        [spaces.Box(-1, 1, (2,)), spaces.Dict(z=spaces.Box(0, 1), a=spaces.Box(2, 3))]
    ),
)
ACTION_SPACE = spaces.Dict(valve=spaces.Box(0, 100, (1,)), torque=spaces.Box(-2, 2, (2,)))


class SamplingEnv(gymnasium.Env):
    def __init__(self, action_space=ACTION_SPACE):
        self.observation_space, self.action_space = OBSERVATION_SPACE, action_space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.fixture
def record_dataset(tmp_path, monkeypatch, recwarn):
    """Returns a function that records 5 steps, and returns the directory, observations, actions."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))

    def record_steps(env, dataset_id="test-v0", data_format="hdf5", **metadata):
        collector = minari.DataCollector(env, data_format=data_format)
        actions = [env.action_space.sample() for _ in range(5)]
        observations = [collector.reset(seed=0)[0], *(collector.step(a)[0] for a in actions)]
        collector.create_dataset(dataset_id)
        collector.close()
        update_metadata(tmp_path / "root" / dataset_id, **metadata)
        return tmp_path / "root" / dataset_id, observations[:-1], actions

    return record_steps


def update_metadata(directory, env_spec_fields=None, **fields):
    metadata = json.loads((file := directory / "data" / "metadata.json").read_text()) | fields
    if env_spec_fields:
        metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | env_spec_fields)
    file.write_text(json.dumps(metadata))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_nested_spaces_load_in_gymnasium_order(record_dataset, data_format):
    directory, observations, actions = record_dataset(SamplingEnv(), data_format=data_format)
    experiment = build_offline_experiment(directory, env=None)
    steps = load_seed_dataset(experiment, None, {}).dataset.buffer.steps
    expected = [spaces.flatten(OBSERVATION_SPACE, obs) for obs in observations]
    np.testing.assert_array_equal(steps.obs[0], np.float32(expected))
    expected = [[action["valve"][0] / 50 - 1, *action["torque"] / 2] for action in actions]
    np.testing.assert_allclose(steps.action[0], expected, atol=1e-6)
    stored_env = build_experiment(json.loads(json.dumps(experiment.config))).env
    np.testing.assert_array_equal(
        stored_env.observation_codec.encode(observations[0]), steps.obs[0, 0]
    )


def test_observation_keys_select_entries_without_env(record_dataset):
    directory, observations, _ = record_dataset(SamplingEnv())
    experiment = build_offline_experiment(directory, env=None, observation_keys=("gear",))
    obs = load_seed_dataset(experiment, None, {}).dataset.buffer.steps.obs[0]
    np.testing.assert_array_equal(obs.argmax(1) + 1, [obs["gear"] for obs in observations])


def test_discrete_action_space_is_refused(record_dataset):
    with pytest.raises(exjax.InputError, match=r"Discrete\(2\)"):
        exjax.load_dataset(record_dataset(gymnasium.make("CartPole-v1"))[0])


def test_dataset_supplies_env_and_reference_returns(record_dataset, tmp_path):
    env = gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=5)
    directory, *_ = record_dataset(env, ref_min_score=-30.0, ref_max_score=-10.0)
    experiment = build_offline_experiment(directory)
    settings = [experiment.config[key] for key in ("env", "env_kwargs", "episode_length")]
    assert settings == ["gymnasium:Pendulum-v1", {"g": 3.0}, 5]
    assert (
        experiment.env.return_scoring.compute_metrics(np.array([-15.0]))["normalized_score"] == 75
    )
    assert build_offline_experiment(directory, episode_length=9).env.spec.episode_length == 9

    # The env of a stored config is not a default.
    config = build_offline_experiment(directory, env="none:3x1").config | {"format_version": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = build_experiment(exjax.load_config(tmp_path / "config.json"))
    assert (stored.config["env"], stored.config["reference_returns"]) == ("none:3x1", None)


def test_evaluation_env_spec_takes_precedence(record_dataset):
    eval_env_spec = gymnasium.make("Pendulum-v1", max_episode_steps=7).spec.to_json()
    directory, *_ = record_dataset(gymnasium.make("Pendulum-v1"), eval_env_spec=eval_env_spec)
    assert build_offline_experiment(directory).env.spec.episode_length == 7


def test_goal_dataset_loads_in_its_own_env(record_dataset):
    pytest.importorskip("gymnasium_robotics")
    name = "gymnasium_robotics:PointMaze_UMaze-v3"
    directory, observations, _ = record_dataset(gymnasium.make(name))
    experiment = build_offline_experiment(directory, "goal_planner")
    assert experiment.config["env"] == f"gymnasium:{name}"
    assert experiment.run_config.eval_episodes == 20
    user_code.check_code_allowed(experiment.config, directory)
    obs = exjax.load_dataset(directory, experiment.env).steps.obs[0, 0]
    expected = [*observations[0]["achieved_goal"], *observations[0]["observation"]]
    np.testing.assert_array_equal(obs, np.float32(expected))
    with pytest.raises(exjax.InputError, match="set env to the dataset's environment"):
        exjax.load_dataset(directory, "d4rl:maze2d-umaze")


@pytest.mark.filterwarnings("ignore:.*no evaluation episodes")
@pytest.mark.parametrize("env_spec_fields", [{}, {"id": "Unregistered-v0"}])
def test_task_policy_observes_desired_goal_of_dataset(record_dataset, env_spec_fields):
    pytest.importorskip("gymnasium_robotics")
    env = gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3")
    directory, observations, _ = record_dataset(env, env_spec_fields=env_spec_fields)
    experiment = build_offline_experiment(directory)
    obs = load_seed_dataset(experiment, None, {}).dataset.buffer.steps.obs[0, 0]
    indices = list(experiment.env.observation_codec.get_indices("desired_goal"))
    np.testing.assert_array_equal(
        np.asarray(obs)[indices], np.float32(observations[0]["desired_goal"])
    )
    assert len(obs) == 8
    own_task = build_offline_experiment(directory, reward_function=lambda obs, *_: obs[0])
    assert own_task.env.spec.obs_size == 6


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": "Lab-v0", "entry_point": "lab_module:Env"}, "Lab-v0 is not registered"),
        ({"id": "lab_module:Lab-v0"}, "not a Gymnasium id"),
        ({"kwargs": {"name": "lab_module:Env"}}, "names the code lab_module"),
        ({"kwargs": {"mass": 2}}, "mass"),
        ({"additional_wrappers": [{"name": "TransformReward"}]}, "wrapper TransformReward"),
        ({"id": "MountainCarContinuous-v0", "kwargs": {}}, r"sizes are \(2, 1\)"),
    ],
)
def test_unbuildable_env_is_reported_and_not_imported(
    record_dataset, fields, cause, tmp_path, monkeypatch
):
    (tmp_path / "lab_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    directory, *_ = record_dataset(gymnasium.make("Pendulum-v1"), env_spec_fields=fields)
    with pytest.warns(UserWarning, match=f"no evaluation episodes: .*{cause}"):
        experiment = build_offline_experiment(directory)
    assert experiment.config["env"] == "none:3x1"
    assert experiment.env.action_codec.high == 2
    assert "lab_module" not in sys.modules


def test_arrow_dataset_without_spaces_is_refused(record_dataset):
    env = gymnasium.make("Pendulum-v1")
    directory, *_ = record_dataset(env, data_format="arrow", action_space=None)
    with pytest.raises(exjax.InputError, match="no action_space"):
        exjax.load_dataset(directory)


def test_root_directory_loads_only_dataset_or_names_all(record_dataset, tmp_path):
    directory, *_ = record_dataset(gymnasium.make("Pendulum-v1"), "lab/first-v0")
    assert exjax.load_dataset(tmp_path / "root").rows == 5
    assert build_offline_experiment(tmp_path / "root").config["env"] == "gymnasium:Pendulum-v1"
    shutil.copytree(directory, tmp_path / "root" / "second-v0")
    with pytest.raises(exjax.InputError, match="one of: lab/first-v0, second-v0"):
        exjax.load_dataset(tmp_path / "root")
