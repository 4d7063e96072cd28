"""Run outputs after a failure in a figure, an environment or an evaluation, or after a signal."""

import itertools
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, create_stub_config, load_loop_state
from stub_agent import StubEnv

import exjax
from exjax.agents.scripted import UniformRandomPolicy
from exjax.envs.base import Env, Outcome
from exjax.envs.host_callbacks import call_on_host
from exjax.errors import TrainingInterrupted
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training import evaluation
from exjax.types import Spec
from exjax.utils.prng import make_key


class NaNEnv(StubEnv):
    def step(self, state, action):
        return state, Outcome(state * jnp.nan, jnp.float32(0), jnp.array(False))


class UnstableActionEnv(StubEnv):
    """The reward is the action, or NaN for the action of `StubAgent` at weight `NAN_WEIGHT`."""

    NAN_WEIGHT = None

    def step(self, state, action):
        reward = jnp.where(action[0] == -self.NAN_WEIGHT / 128, jnp.nan, action[0])
        return state, Outcome(state, reward, jnp.array(False))


class HookedEnv(StubEnv):
    """The reward is the action, and each step calls `on_step` on the host."""

    spec = Spec(obs_size=1, action_size=1, episode_length=1000)
    on_step = staticmethod(lambda: None)

    def step(self, state, action):
        def call_hook(rows):
            self.on_step()
            return [rows]

        reward = call_on_host(call_hook, [action], action)[0][0]
        return state, Outcome(state, reward, jnp.array(False))


class CountdownEnv(Env):
    """Copy i terminates after `lengths[i]` steps. `row_counts` has the batch size of each step."""

    spec = Spec(obs_size=2, action_size=1, episode_length=6)

    def __init__(self, lengths):
        self.lengths, self.row_counts = lengths, []

    def reset(self, key):
        return self.reset_initial(key, 0)

    def reset_initial(self, key, index):
        obs = jnp.array([jnp.asarray(self.lengths)[index], jax.random.uniform(key)])
        return obs, obs

    def step(self, state, action):
        def count_rows(rows):
            self.row_counts.append(len(rows))
            return [rows]

        obs = call_on_host(count_rows, [state], state)[0] + jnp.array([-1, action[0]])
        return obs, Outcome(obs, obs[1], obs[0] == 0)


def test_summary_is_written_when_a_figure_fails(tmp_path, monkeypatch):
    def simulate_figure_error(run):
        raise ValueError("no figure")

    monkeypatch.setattr("exjax.analysis.run_figures.draw_figures", simulate_figure_error)
    with pytest.raises(ValueError, match="no figure"):
        exjax.run(create_stub_config(), tmp_path, False)
    run = RunDirectory(tmp_path)
    assert run.read_summary()["metrics"]["return"] == [run.read_rows()[-1]["return"]]


def test_failure_names_the_environment_when_every_step_is_nan(tmp_path):
    with pytest.raises(exjax.RunError, match="seed 0 failed: the environment gave NaN"):
        exjax.run(create_stub_config(env=f"{__name__}:NaNEnv"), tmp_path, False)
    assert "the environment gave NaN" in RunDirectory(tmp_path).read_summary()["failed"]["0"]


def test_unstable_evaluation_sets_dependent_scores_to_none(tmp_path, monkeypatch):
    settings = {"steps": 8, "seeds": (0, 1)}
    stable = exjax.run(create_stub_config(**settings), tmp_path / "stable", False)["metrics"]
    weight = float(exjax.load(tmp_path / "stable", 0).state["weights"][0])
    monkeypatch.setattr(UnstableActionEnv, "NAN_WEIGHT", weight)
    config = create_stub_config(env=f"{__name__}:UnstableActionEnv", **settings)

    metrics = exjax.run(config, tmp_path / "unstable", False)["metrics"]
    names = "return", "return_best", "return_curve_mean"
    assert metrics == {name: [None, stable[name][1]] for name in names} | {
        "unstable_episodes": [1, 0]
    }

    # The last evaluation is now stable, and the curve still includes the unstable one.
    metrics = exjax.run(config | {"steps": 12}, tmp_path / "unstable", False)["metrics"]
    assert metrics["return"][0] == -2 * (weight + 4) / 128
    assert metrics["return_best"][0] is metrics["return_curve_mean"][0] is None


def test_signal_cancels_a_long_evaluation_and_the_run_resumes(tmp_path, monkeypatch):
    config = create_stub_config(env=f"{__name__}:HookedEnv", steps=8, eval_every=8, save_seconds=0)
    config["capacity"] = 2 * HookedEnv.spec.episode_length
    expected = exjax.run(config, tmp_path / "uninterrupted", False)
    step_counter = itertools.count()

    def interrupt_evaluation():
        if next(step_counter) == 20:  # Training takes 8 steps, so this one is in the evaluation.
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.01)

    run = RunDirectory(tmp_path / "interrupted")
    with monkeypatch.context() as patch:
        patch.setattr(HookedEnv, "on_step", staticmethod(interrupt_evaluation))
        patch.setattr("exjax.runs.scheduler.POLL_SECONDS", 0.02)
        with pytest.raises(TrainingInterrupted):
            exjax.run(config, run.path, False)
    assert next(step_counter) < HookedEnv.spec.episode_length / 5
    assert [row["step"] for row in run.read_rows()] == [4]
    assert 4 <= run.get_checkpoints(0).get_latest_step() < 8
    assert run.read_summary() is None

    assert exjax.run(config, run.path, False) == expected
    assert run.read_rows() == RunDirectory(tmp_path / "uninterrupted").read_rows()
    assert_identical(load_loop_state(run.path, 0), load_loop_state(tmp_path / "uninterrupted", 0))


def test_run_episodes_skips_finished_blocks_and_gives_identical_episodes(monkeypatch):
    lengths = np.ones(48, int)
    lengths[::2], lengths[[5, 40]] = 2, 4  # 48, 25, 2 and 2 episodes are live at the first steps.

    def collect_episodes():
        env, agent = CountdownEnv(lengths), UniformRandomPolicy(action_size=1)
        episodes = jax.jit(lambda key: evaluation.run_episodes(env, agent, None, key, 48))(
            make_key(0)
        )
        valid = np.asarray(episodes.valid)
        np.testing.assert_array_equal(valid.sum(0), lengths)
        return jax.tree.map(lambda leaf: leaf[valid], episodes), env.row_counts

    monkeypatch.setattr(evaluation, "is_cpu_backend", lambda: True)
    in_blocks, row_counts = collect_episodes()
    assert row_counts == [16] * (3 + 2 + 1 + 1)
    monkeypatch.setattr(evaluation, "is_cpu_backend", lambda: False)
    expected, row_counts = collect_episodes()
    assert row_counts == [48] * 4
    assert_identical(in_blocks, expected)
