"""What each method observes, and how it is evaluated, in a Gymnasium goal environment."""

import json

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_finetuning_config, make_small_config
from test_export_policy import make_config
from test_loaded_policy import ReachEnv
from untrained_runs import write_untrained_run

import exjax
from exjax.commands.episode_setup import build_episode_env
from exjax.runs.config.descriptions import describe_config
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides

ENV, OTHER_ENV = "gymnasium:Reach-v0", "gymnasium:OtherReach-v0"
ALL_KEYS = ("achieved_goal", "desired_goal", "observation")


@pytest.fixture(autouse=True)
def register_environments(monkeypatch):
    for name in "Reach-v0", "OtherReach-v0":
        spec = gymnasium.envs.registration.EnvSpec(name, ReachEnv, max_episode_steps=20)
        monkeypatch.setitem(gymnasium.registry, name, spec)


def compute_reward(obs, action, next_obs):
    return next_obs[0]


def test_finetuning_from_scratch_observes_desired_goal():
    config = make_config("finetune", env=ENV)
    assert build_experiment(config).config["observation_keys"] == ALL_KEYS
    assert build_experiment(config | {"reward_function": compute_reward}).env.spec.obs_size == 5
    chosen = build_experiment(config | {"observation_keys": "observation, achieved_goal"})
    assert chosen.config["observation_keys"] == ("observation", "achieved_goal")
    settings = describe_config(make_config("offline", env=ENV))
    assert {setting.key: setting.value for setting in settings}["observation_keys"] == ALL_KEYS


@pytest.mark.parametrize(
    ("base", "key"), [("finetune", "pretrained"), ("offline", "dataset"), ("sage", "dataset")]
)
def test_task_on_a_run_without_desired_goal_is_refused(base, key, tmp_path):
    source = write_untrained_run(tmp_path / "run", make_small_config(env=ENV))
    config = make_config(base, env=ENV, **{key: source})
    message = f"set reward_function, or train that run with observation_keys={','.join(ALL_KEYS)}"
    with pytest.raises(exjax.InputError, match=message):
        build_experiment(config)
    for fix in {"reward_function": compute_reward}, {"observation_keys": ALL_KEYS[::2]}:
        assert build_experiment(config | fix).env.spec.obs_size == 5


def test_observation_keys_apply_in_another_environment(tmp_path):
    config = make_small_config(env=ENV, observation_keys=ALL_KEYS)
    source = write_untrained_run(tmp_path / "run", config)
    finetuning = build_experiment(make_finetuning_config("finetune", source, env=OTHER_ENV))
    assert finetuning.config["observation_keys"] == ALL_KEYS
    assert build_episode_env(exjax.load(source), {"env": OTHER_ENV}).spec.obs_size == 7


def test_only_a_builtin_episode_count_is_raised(tmp_path):
    def count_episodes(config):
        return build_experiment(config).run_config.eval_episodes

    config = with_overrides(exjax.load_config("metra"), {"eval_episodes": 1}, kind="preset")
    assert count_episodes(config | {"env": ENV}) == 20
    assert count_episodes(config | {"env": "maze:square_a"}) == 1
    chosen = build_experiment(make_config("metra", env=ENV, eval_episodes=2)).config
    (tmp_path / "config.json").write_text(json.dumps(chosen | {"format_version": 2}))
    assert count_episodes(tmp_path / "config.json") == 2


def test_stored_goal_map_agrees_with_the_environment():
    task, desired_goal = exjax.make_env(ENV).goal_task, np.float32([0.9, -0.6])
    expected = task.move_to_goal(jnp.asarray(task.example_state), desired_goal)
    np.testing.assert_allclose(task.get_goal_map().create_goals(desired_goal), expected, atol=1e-6)
