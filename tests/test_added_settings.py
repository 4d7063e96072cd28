"""Runs that were stored before some of today's settings existed."""

import json
import shutil

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ROOT, assert_refused, create_stub_config
from test_export_policy import GOAL_MAZE, STORED, make_config
from test_loaded_policy import ReachEnv
from untrained_runs import write_untrained_run

import exjax
from exjax.runs.config.experiment import (
    build_experiment,
    build_experiment_for_directory,
    build_stored_experiment,
)
from exjax.runs.config.loading import with_overrides
from exjax.runs.config.stored_spaces import SPACE_KEYS
from exjax.runs.storage.run_directory import RunDirectory

ENV = "gymnasium:Stored-v0"


class GridEnv(gymnasium.Env):
    observation_space = spaces.Dict(grid=spaces.Box(0, 255, (48,), np.uint8))
    action_space = spaces.Box(-1, 1, (48,))  # The stub agent's action has the observation's size.

    def reset(self, seed=None, options=None):
        return {"grid": np.arange(48, dtype=np.uint8)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def register_env(monkeypatch, env_class):
    spec = gymnasium.envs.registration.EnvSpec("Stored-v0", env_class, max_episode_steps=20)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def remove_added_settings(workdir):
    config = json.loads((path := workdir / "config.json").read_text())
    added_keys = ("observation_keys", "env_kwargs", "rescale_rewards", *SPACE_KEYS)
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in added_keys}))


def test_offline_run_resumes_with_the_command_that_began_it(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "format_1_offline", tmp_path / "run")
    sizes = {"agent__width": 8, "agent__critic__width": 8, "generated_steps": 4000}
    config = make_config("offline", steps=10, eval_episodes=2, episode_length=20, **sizes)
    message = r"rescale_rewards is False there .* use `exjax run \S+config.json --workdir \S+`"
    assert_refused(config | {"rescale_rewards": True}, run, message)
    for label in "first", "second":  # The first resume rewrites config.json.
        assert exjax.run(config | {"label": label}, run, False)["seeds"] == [0]
        stored = exjax.load(run).config
        assert (stored["label"], stored["rescale_rewards"]) == (label, False)


def test_run_without_an_environment_keeps_its_action_units(tmp_path):
    with h5py.File(dataset := tmp_path / "data.hdf5", "w") as file:
        file["observations"] = file["actions"] = np.linspace(-3, 3, 50)[:, None]
        file["rewards"], file["terminals"] = np.zeros(50), np.ones(50, bool)
    config = make_config("offline", env=None, dataset=dataset)
    remove_added_settings(run := write_untrained_run(tmp_path / "run", config))
    assert build_experiment(config).env.action_codec is not None
    assert build_experiment_for_directory(RunDirectory(run), config).env.action_codec is None


def test_goal_environment_run_keeps_desired_goal(monkeypatch, tmp_path):
    register_env(monkeypatch, ReachEnv)
    keys = tuple(ReachEnv.observation_space)
    config = create_stub_config(env=ENV)
    run = write_untrained_run(tmp_path / "run", config | {"observation_keys": keys})
    remove_added_settings(run)
    for experiment in (
        build_experiment_for_directory(RunDirectory(run), config),
        build_experiment(run / "config.json"),
        build_experiment(make_config("offline", dataset=run)),
    ):
        assert experiment.config["observation_keys"] == keys


def test_run_that_observed_an_image_loads_with_its_buffer(monkeypatch, tmp_path):
    register_env(monkeypatch, GridEnv)
    exjax.run(create_stub_config(env=ENV), tmp_path, False)
    expected = exjax.load(tmp_path).act(np.ones(48))
    remove_added_settings(tmp_path)
    image_space = spaces.Dict(grid=spaces.Box(0, 255, (4, 4, 3), np.uint8))
    monkeypatch.setattr(GridEnv, "observation_space", image_space)
    run = exjax.load(tmp_path)
    np.testing.assert_array_equal(run.act(np.ones(48)), expected)
    np.testing.assert_array_equal(run.buffer.steps.obs[0, 0], np.arange(48))
    with pytest.raises(exjax.InputError, match="is an image"):
        exjax.evaluate(tmp_path)


def test_retuned_config_keeps_a_stored_runs_values():
    directory = RunDirectory(STORED / "format_1_gaussian")
    config = make_config("finetune", env=GOAL_MAZE, pretrained=STORED / "format_1_pretrained")
    stored = build_stored_experiment(directory.read_config() | {"env": GOAL_MAZE}).config
    resumed, new = build_experiment_for_directory(directory, config), build_experiment(config)
    for key in "agent", "discount", "n_step", "recency", "batch_size":
        assert resumed.config[key] == stored[key]
    assert new.config["agent"] != stored["agent"]
    overridden = build_experiment_for_directory(directory, with_overrides(config, {"n_step": 7}))
    assert overridden.config["n_step"] == 7
