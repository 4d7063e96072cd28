"""A loaded policy in its environment's own spaces, which the run stores."""

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_refused, create_stub_config, make_small_config
from test_export_policy import make_config, run_jax
from untrained_runs import write_untrained_run

import exjax
from exjax.runs.config.experiment import build_experiment

LOW, HIGH = np.float16([[0, -5], [2, 2]]), np.float16([[100, 1], [2, 3]])


class NestedEnv(gymnasium.Env):
    observation_space = spaces.Dict(
        velocity=spaces.Box(-2, 2, (2, 2)),
        contacts=spaces.Tuple((spaces.Discrete(3, start=1), spaces.Box(-2, 2, ()))),
    )
    action_space = spaces.Box(LOW, HIGH, dtype=np.float16)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class ReachEnv(gymnasium.Env):
    """`observation` is twice the position, and a constant."""

    observation_space = spaces.Dict(
        {"observation": spaces.Box(-99, 99, (3,))}
        | {key: spaces.Box(-99, 99, (2,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-0.5, 0.5, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
        return make_reach_obs(self.position, self.goal), {}

    def step(self, action):
        self.position = self.position + action
        return make_reach_obs(self.position, self.goal), 0.0, False, False, {"success": False}


def make_reach_obs(position, goal):
    position, goal = np.float32(position), np.float32(goal)
    observation = np.float32([*2 * position, 7])
    return {"observation": observation, "achieved_goal": position, "desired_goal": goal}


@pytest.fixture(autouse=True)
def register_environments(monkeypatch):
    for name, env_class in {"Nested-v0": NestedEnv, "Reach-v0": ReachEnv}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, env_class, max_episode_steps=20)
        monkeypatch.setitem(gymnasium.registry, name, spec)


@pytest.fixture
def nested_run(tmp_path):
    return write_untrained_run(tmp_path / "run", make_small_config(env="gymnasium:Nested-v0"))


@pytest.mark.parametrize("is_registered", [True, False])
def test_policy_takes_own_observations_and_returns_own_actions(nested_run, is_registered, tmp_path):
    if not is_registered:
        del gymnasium.registry["Nested-v0"]
    run, space = exjax.load(nested_run), NestedEnv.observation_space
    observations = [NestedEnv().reset(seed)[0] for seed in range(3)]
    vectors = np.float32([spaces.flatten(space, obs) for obs in observations])
    normalized = run.act(vectors)
    assert np.abs(normalized).max() <= 1
    expected = LOW + (np.reshape(normalized, (3, 2, 2)) + 1) / 2 * np.float32(HIGH - LOW)

    np.testing.assert_allclose(run.act(observations[0]), normalized[0], atol=1e-5)
    action = run.act_in_env(observations[0])
    assert action.dtype == np.float16
    assert action in NestedEnv.action_space
    np.testing.assert_allclose(action, expected[0], rtol=1e-3, atol=1e-3)
    batch = gymnasium.vector.utils.create_empty_array(space, 3)
    batch = gymnasium.vector.utils.concatenate(space, observations, batch)
    np.testing.assert_allclose(run.act_in_env(batch), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(exjax.InputError, match=r"has no entry 'contacts\.0'"):
        run.act({"velocity": np.zeros((2, 2))})
    with pytest.raises(exjax.InputError, match=r"have 8 entries, but these have shape \(3,\)"):
        run.act(np.zeros(3))

    if not is_registered:
        exjax.export_policy(nested_run, path := tmp_path / "policy.jaxexport", env_units=True)
        np.testing.assert_allclose(run_jax(path, obs=vectors), expected.reshape(3, 4), atol=1e-3)
        with pytest.raises(exjax.InputError, match="Nested"):
            _ = run.visits


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("action_space", spaces.Box(LOW, 2 * HIGH, dtype=np.float16), r"action space.* to \[200"),
        (
            "observation_space",
            spaces.Dict(list(NestedEnv.observation_space.items())[::-1]),
            r"observation space.*'velocity' float32\[2, 2\] is now 'contacts.0'",
        ),
    ],
)
def test_changed_space_is_refused(nested_run, name, space, message, monkeypatch, tmp_path):
    obs = NestedEnv().reset(0)[0]
    expected, config = exjax.load(nested_run).act_in_env(obs), nested_run / "config.json"
    monkeypatch.setattr(NestedEnv, name, space)
    with pytest.raises(exjax.InputError, match=message):
        exjax.evaluate(nested_run)
    with pytest.raises(exjax.InputError, match=message):
        exjax.rollout(nested_run, tmp_path / "episodes.hdf5")
    assert_refused(config, nested_run, message)
    np.testing.assert_equal(exjax.load(nested_run).act_in_env(obs), expected)
    new_codec = build_experiment(config).config[name.replace("space", "codec")]
    assert new_codec != exjax.load_config(config).to_dict()[name.replace("space", "codec")]


def test_run_with_stored_spaces_resumes_and_refuses_other_observation_keys(tmp_path):
    config = create_stub_config(env="gymnasium:Reach-v0", observation_keys=("achieved_goal",))
    exjax.run(config, tmp_path, progress=False)
    stored = exjax.load_config(tmp_path / "config.json")
    stored.steps = 8
    exjax.run(stored, tmp_path, progress=False)
    assert exjax.load(tmp_path).step == 8
    with pytest.raises(exjax.InputError, match=r"'achieved_goal' .* is now 'desired_goal'"):
        exjax.evaluate(tmp_path, {"observation_keys": ("desired_goal",)})


def test_goal_policy_takes_its_goal_from_desired_goal(tmp_path):
    workdir = write_untrained_run(tmp_path / "run", make_config("metra", env="gymnasium:Reach-v0"))
    obs = make_reach_obs([0.1, 0.2], [0.9, -0.6])
    run = exjax.load(workdir)
    state, goal = map(run.observation_codec.encode, (obs, make_reach_obs([0.9, -0.6], [0, 0])))
    expected = run.act(state, goal=goal)
    assert not np.allclose(expected, run.act(state, goal=-goal), atol=1e-3)
    np.testing.assert_allclose(run.act(obs), expected, atol=1e-4)
    del gymnasium.registry["Reach-v0"]
    batch = {key: np.stack([value] * 2) for key, value in obs.items()}
    np.testing.assert_allclose(exjax.load(workdir).act_in_env(batch), [expected / 2] * 2, atol=1e-4)


def test_policy_without_an_environment_acts_in_the_units_of_its_dataset(tmp_path):
    generator = np.random.default_rng(0)
    with h5py.File(dataset := tmp_path / "data.hdf5", "w") as file:
        file["observations"] = obs = np.float32(generator.uniform(-1, 1, (50, 1)))
        file["actions"] = generator.uniform(18, 22, (50, 1))
        file["rewards"], file["terminals"] = np.zeros(50), np.ones(50, bool)
    config = make_config("offline", env=None, dataset=dataset)
    run = exjax.load(workdir := write_untrained_run(tmp_path / "run", config))
    actions = run.act(obs)
    assert 15 < actions.min() < actions.max() < 25
    np.testing.assert_allclose(run.act_in_env(obs), actions, rtol=1e-6)
    exjax.export_policy(workdir, path := tmp_path / "policy.jaxexport")
    np.testing.assert_allclose(run_jax(path, obs=obs), actions, rtol=1e-5)
