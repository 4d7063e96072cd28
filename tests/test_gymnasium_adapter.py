"""The Gymnasium adapter: spaces, the life cycle of instances, wrappers, goals and threads."""

import contextlib
import threading
import time
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_small_config

import exjax
from exjax.agents.base import GoalReacher
from exjax.agents.scripted import UniformRandomPolicy
from exjax.envs.adapters import parallel_steps
from exjax.runs.config.gymnasium_migration import migrate_observation_keys
from exjax.training import evaluation
from exjax.utils.prng import make_key

gymnasium = pytest.importorskip("gymnasium")
spaces, wrappers = gymnasium.spaces, gymnasium.wrappers


class RecordingEnv(gymnasium.Env):
    """Observes a seeded number plus its step count. At most `limit` instances can be open."""

    observation_space = spaces.Box(0, 99, (1,))
    events: ClassVar[list] = []

    def __init__(self, action_space=None, limit=np.inf, error=None):
        if self.count_open_instances() >= limit:
            raise RuntimeError("too many clients")
        self.action_space, self.error = action_space or spaces.Box(-1, 1, (1,)), error
        self.events.append(("open", None))

    @classmethod
    def get_values(cls, kind):
        return [value for event, value in cls.events if event == kind]

    @classmethod
    def count_open_instances(cls):
        return len(cls.get_values("open")) - len(cls.get_values("close"))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.events.append(("reset", seed))
        self.value = self.np_random.random(1, "f")
        return self.value, {}

    def step(self, action):
        if self.error:
            raise self.error
        self.events.append(("step", action))
        self.value = self.value + 1
        return self.value, 1.0, False, False, {}

    def close(self):
        self.events.append(("close", None))


class PlaneEnv(gymnasium.Env):
    """A point that observes (time, x, y, 10 y + 1). `test` selects how it reports success."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        [
            ("observation", spaces.Box(-99, 99, (4,))),
            ("desired_goal", spaces.Box(-99, 99, (2,))),
            ("achieved_goal", spaces.Box(-99, 99, (2,))),
        ]
    )

    def __init__(self, test="success", terminates=False):
        self.test, self.terminates = test, terminates
        if test == "compute_reward":
            self.compute_reward = lambda *arguments: self.is_close(*arguments) - 1.0
        if test == "compute_terminated":
            self.compute_terminated = self.is_close

    def is_close(self, achieved, desired, info):
        return np.linalg.norm(achieved - desired) < 0.01

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, (self.point, self.goal) = (
            0,
            self.np_random.uniform([[0], [2]], [[1], [3]], (2, 2)),
        )
        return self.get_obs(), {}

    def step(self, action):
        self.time, self.point = self.time + 1, self.point + action
        success = self.is_close(self.point, self.goal, {})
        return self.get_obs(), 0.0, self.terminates and success, False, {self.test: success}

    def get_obs(self):
        obs = np.array([self.time, *self.point, 10 * self.point[1] + 1])
        return {"observation": obs, "desired_goal": self.goal, "achieved_goal": self.point}


class GreedyReacher(GoalReacher):
    """Moves straight to the goal until time 4, and then away from it."""

    def reach(self, state, obs, goal, key, explore):
        return jnp.where(obs[0] < 4, jnp.clip(goal[1:3] - obs[1:3], -1, 1), jnp.array([1.0, 0.0]))

    act = init = sample = update = distance = None


class RunningMeanWrapper(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs
        return obs - self.mean


class UnseededNoiseWrapper(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.default_rng().random()


def freeze_normalizer(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.fixture
def register_env(monkeypatch):
    """Returns a function that registers an entry point, and returns the environment's name."""
    monkeypatch.setattr(RecordingEnv, "events", [])

    def register_entry_point(entry_point, **kwargs):
        spec = gymnasium.envs.registration.EnvSpec(
            "Adapter-v0", entry_point, max_episode_steps=6, kwargs=kwargs
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return f"gymnasium:{spec.id}"

    return register_entry_point


def evaluate_agent(env, agent):
    with env.open_resources():
        run = jax.jit(lambda key: evaluation.evaluate(env, agent, None, key, 10))
        return jax.device_get(run(make_key(0)))


def test_rollout_sends_int32_seeds_and_own_dtypes_and_closes_instances(register_env, tmp_path):
    space = spaces.Dict(arm=spaces.Box(2, 3, (2, 2), np.float16), grip=spaces.Box(0, 0.5, ()))
    name = register_env(RecordingEnv, action_space=space)
    assert exjax.rollout("random", tmp_path / "steps.h5", name, episodes=16) == 96
    assert all(0 <= seed < 2**31 for seed in RecordingEnv.get_values("reset"))
    assert all(space.contains(action) for action in RecordingEnv.get_values("step"))
    assert RecordingEnv.get_values("step")[0]["arm"].dtype == np.float16
    assert RecordingEnv.count_open_instances() == 0


def test_instances_are_closed_after_an_error_in_step(register_env, tmp_path):
    name = register_env(RecordingEnv, error=ValueError("broken joint"))
    with pytest.raises(Exception, match="broken joint"):
        exjax.rollout("random", tmp_path / "steps.h5", name, episodes=3)
    assert RecordingEnv.count_open_instances() == 0


def test_instances_are_closed_after_an_interrupt(register_env):
    env = exjax.make_env(register_env(RecordingEnv))
    with contextlib.suppress(KeyboardInterrupt), env.open_resources():
        jax.block_until_ready(env.reset(make_key(0)))
        assert RecordingEnv.count_open_instances() == 1
        raise KeyboardInterrupt
    assert RecordingEnv.count_open_instances() == 0


def test_single_instance_serves_interleaved_episodes_by_replay(register_env):
    env = exjax.make_env(register_env(RecordingEnv, limit=1))
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    with env.open_resources():
        states, starts = map(
            list, zip(*(jax.device_get(reset(make_key(i))) for i in (0, 1)), strict=True)
        )
        for step_count in (1, 2):
            for index in (0, 1):
                states[index], outcome = step(states[index], jnp.zeros(1))
                np.testing.assert_allclose(outcome.obs, starts[index] + step_count, rtol=1e-6)


def test_instance_limit_is_reported_in_one_line(register_env, tmp_path):
    with pytest.raises(exjax.RunError, match=r"cannot create instance 2 .*too many clients"):
        exjax.rollout("random", tmp_path / "a.h5", register_env(RecordingEnv, limit=1), episodes=2)
    assert RecordingEnv.count_open_instances() == 0


def test_action_bounds_at_float_maximum_are_refused(register_env):
    limit = np.finfo(np.float32).max
    with pytest.raises(exjax.InputError, match=r"Adapter-v0: .*unbounded"):
        exjax.make_env(register_env(RecordingEnv, action_space=spaces.Box(-limit, limit, (1,))))
    assert RecordingEnv.count_open_instances() == 0


@pytest.mark.parametrize(
    "wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward, RunningMeanWrapper]
)
def test_stateful_wrapper_is_refused_by_name(register_env, wrapper, tmp_path):
    name = register_env(lambda: wrappers.ClipReward(wrapper(RecordingEnv()), -9, 9))
    assert exjax.make_env(name).spec.action_size  # A stored run needs this to load.
    with pytest.raises(exjax.InputError, match=f"wrapper {wrapper.__name__} keeps state"):
        exjax.run(make_small_config(env=name), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "wrapper", [freeze_normalizer, UnseededNoiseWrapper, wrappers.TimeAwareObservation]
)
def test_wrapper_without_state_across_episodes_is_accepted(register_env, wrapper):
    name = register_env(lambda: wrapper(wrappers.TimeLimit(RecordingEnv(limit=1), 6)))
    env = exjax.make_env(name)
    env.check_machine()
    assert env.spec.episode_length == 6


def test_unknown_keyword_in_env_kwargs_is_refused():
    with pytest.raises(exjax.InputError, match=r"Pendulum-v1: .*'gravity'"):
        exjax.make_env("gymnasium:Pendulum-v1", env_kwargs={"gravity": 1.0})


@pytest.mark.parametrize("keys", [None, ["observation"], ["observation", "desired_goal"]])
def test_goal_state_moves_copies_and_linear_functions_of_achieved_goal(register_env, keys):
    env, reference = exjax.make_env(register_env(PlaneEnv), observation_keys=keys), PlaneEnv()
    state, obs = jax.jit(env.reset)(make_key(0))
    reference.reset(seed=int(state.seed))
    np.testing.assert_allclose(env.position(obs), reference.point, rtol=1e-6)
    reference.point = reference.goal
    expected = env.observation_codec.encode(reference.get_obs())
    np.testing.assert_allclose(env.goal_task.create_goal(state, obs), expected, rtol=1e-5)


@pytest.mark.parametrize("test", ["success", "is_success", "compute_terminated", "compute_reward"])
def test_success_rate_counts_the_environments_test_at_any_step(register_env, test):
    env = exjax.make_env(register_env(PlaneEnv, test=test))
    metrics, transitions = evaluate_agent(env, GreedyReacher())
    assert (metrics["success_rate"], metrics["goal_distance"]) == (1, pytest.approx(2))
    assert len(np.unique(transitions.episode_extras["goal"][0], axis=0)) == 10


def test_agent_without_goals_logs_success_rate(register_env):
    env = exjax.make_env(register_env(PlaneEnv))
    assert evaluate_agent(env, UniformRandomPolicy(action_size=2))[0]["success_rate"] == 0


@pytest.mark.parametrize("keys", [None, ["observation", "desired_goal"]])
def test_reaching_a_goal_is_terminal_only_if_it_is_observed(register_env, keys):
    env = exjax.make_env(register_env(PlaneEnv, terminates=True), observation_keys=keys)
    _, transitions = evaluate_agent(env, GreedyReacher())
    assert transitions.valid.sum(0).max() <= 3
    assert (transitions.terminated & transitions.valid).sum() == (10 if keys else 0)


def test_stored_config_without_observation_keys_keeps_desired_goal(register_env):
    config = {"env": register_env(PlaneEnv)}
    expected = ["observation", "desired_goal", "achieved_goal"]
    assert migrate_observation_keys(config)["observation_keys"] == expected
    assert migrate_observation_keys(config | {"observation_keys": None})["observation_keys"] is None
    config = {"env": register_env(RecordingEnv)}
    assert migrate_observation_keys(config) == config


class SleepingInstance:
    """Its `step` releases the GIL."""

    def step(self, action):
        time.sleep(0.005)
        return action, threading.get_ident()


def test_threads_step_slow_instances_in_order(monkeypatch):
    monkeypatch.setattr(parallel_steps, "count_cores", lambda: 2)
    stepper = parallel_steps.BatchStepper()
    instances = [SleepingInstance() for _ in range(6)]
    for _ in range(2 * parallel_steps.TRIAL_LENGTH + 1):
        actions, thread_ids = zip(*stepper.step(instances, range(6)), strict=True)
        assert actions == tuple(range(6))
    assert len(set(thread_ids)) == 2
