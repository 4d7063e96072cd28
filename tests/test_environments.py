"""Every kind of environment inside the compiled loop, and through the commands."""

import dataclasses
import json
import os
import re
import subprocess
import sys

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_identical,
    build_command,
    format_flags,
    load_loop_state,
    make_small_config,
)
from PIL import Image, ImageSequence

import exjax
from exjax.cli import main
from exjax.data import d4rl_writer
from exjax.envs.base import Env, Outcome
from exjax.runs.config.experiment import build_experiment
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.evaluation import run_evaluation_episodes
from exjax.types import Spec
from exjax.utils.prng import make_key

pytest.importorskip("dm_control")
import gymnasium
import oracles
from gymnasium import spaces


def read_hdf5(path):
    with h5py.File(path) as file:
        names = [*file.keys() - {"infos"}, *(f"infos/{name}" for name in file.get("infos", ()))]
        return {name: file[name][:] for name in names}


def make_walker_config(**overrides):
    settings = {"env": "dmc:walker_mass", "keep_physics": True, "eval_episodes": 1, "seeds": (0, 1)}
    return make_small_config(**settings | overrides)


@pytest.fixture(scope="module")
def walker_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("walker")
    exjax.run(make_walker_config(), workdir, progress=False)
    return workdir


def test_physics_resumes_exactly_and_records_its_back_end(walker_run, tmp_path):
    exjax.run(make_walker_config(steps=220), tmp_path, False)
    assert (
        exjax.run(make_walker_config(), tmp_path, False) == RunDirectory(walker_run).read_summary()
    )
    assert_identical(load_loop_state(walker_run, 1), load_loop_state(tmp_path, 1))
    assert json.loads((tmp_path / "config.json").read_text())["physics"] == "c"


def test_bodies_cycle_and_export_relabels_rewards(walker_run, tmp_path):
    arguments = ["export", str(walker_run), "--out", str(tmp_path / "steps.h5")]
    assert main([*arguments, "--relabel", "dmc:walker_mass_flip"]) == 0
    steps = read_hdf5(tmp_path / "steps.h5")
    body_order = (np.arange(5)[:, None] + np.arange(4)) % 5
    np.testing.assert_array_equal(steps["infos/body"].reshape(5, 4, 20).T, [body_order.T] * 20)

    oracle = oracles.DMCOracle("walker_flip", mass=1.8)
    oracle.reset()
    for row in np.flatnonzero(steps["infos/body"] == 4):
        with oracle.physics.reset_context():
            oracle.data.qpos, oracle.data.qvel = steps["infos/qpos"][row], steps["infos/qvel"][row]
        obs, reward, _ = oracle.step(steps["actions"][row])
        np.testing.assert_allclose(steps["next_observations"][row], obs, atol=2e-3)
        assert steps["rewards"][row] == pytest.approx(reward, abs=1e-4)

    with pytest.raises(exjax.InputError, match="same MuJoCo model"):
        exjax.export(walker_run, tmp_path / "other.h5", relabel="dmc:hopper_hop")
    with pytest.raises(exjax.InputError, match="same bodies"):
        exjax.export(walker_run, tmp_path / "other.h5", relabel="dmc:walker_run")


def test_eval_reproduces_summary_and_accepts_overrides(walker_run, capsys):
    before = {path: path.read_bytes() for path in walker_run.rglob("*") if path.is_file()}
    returns = RunDirectory(walker_run).read_summary()["metrics"]["return"]
    assert exjax.evaluate(walker_run)["metrics"]["return"] == pytest.approx(returns, rel=1e-3)
    assert main(["eval", str(walker_run), "--config.bodies=held_out", "--seed", "1"]) == 0
    (held_out,) = re.fullmatch(r"return: (.*)\n", capsys.readouterr().out).groups()
    assert 0 < float(held_out) != round(returns[1], 3)
    assert before == {path: path.read_bytes() for path in walker_run.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.discount=0.5", "unknown setting for new episodes"),
        ("--config.eval_episodes=0", "greater than or equal to 1"),
        ("--config.eval_episodes=100000000", "GiB of memory"),
        ("--config.env=dmc:hopper_hop", "sizes are (24, 6) and (15, 4)"),
        ("--video=out.txt", "ends in .gif or .mp4"),
        ("--video=out.gif", "no renderer"),
    ],
)
def test_eval_rejects_invalid_arguments(
    walker_run, arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", str(walker_run), arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_maze_evaluation_reports_coverage_and_writes_video(finished_run, tmp_path):
    scores = exjax.evaluate(finished_run, {"eval_episodes": 1}, video=tmp_path / "path.gif")
    bins = exjax.make_env("maze:square_a").bins.reachable.sum()
    assert list(scores["metrics"]) == ["coverage", "bins"]
    loaded_run = exjax.load(finished_run, 0)
    transitions = jax.jit(
        lambda: run_evaluation_episodes(
            loaded_run.env, loaded_run.agent, loaded_run.state, loaded_run.key, 1
        )
    )()
    positions = np.concatenate([transitions.obs[:1, 0], transitions.next_obs[:, 0]])
    grid = loaded_run.env.bins
    expected = len(np.unique(np.floor((positions - grid.corner) / grid.size), axis=0))
    assert scores["metrics"]["bins"][0] == expected
    assert scores["metrics"]["coverage"][0] == pytest.approx(expected / bins)
    frames = ImageSequence.Iterator(Image.open(tmp_path / "path.gif"))
    assert sum(frame.info["duration"] for frame in frames) == 21 * 100


@pytest.mark.slow
def test_rollout_writes_states_terminations_and_video(tmp_path):
    environment = os.environ | {"MUJOCO_GL": "osmesa"}
    probe = [sys.executable, "-c", "import mujoco; mujoco.GLContext(8, 8)"]
    can_render = not subprocess.run(probe, env=environment, capture_output=True).returncode
    command = build_command(
        "rollout", "random", "--env", "d4rl:hopper", "--out", tmp_path / "steps.h5"
    )
    video = ["--video", tmp_path / "hop.gif"] if can_render else []
    subprocess.run([*command, *video], env=environment if can_render else None, check=True)

    steps = read_hdf5(tmp_path / "steps.h5")
    assert (steps["terminals"].sum(), steps["timeouts"].sum()) == (10, 0)
    np.testing.assert_array_equal(steps["infos/qpos"][:, 1:], steps["observations"][:, :5])
    np.testing.assert_array_equal(steps["infos/qvel"].clip(-10, 10), steps["observations"][:, 5:])
    if not can_render:
        pytest.skip("the video needs OSMesa")
    assert Image.open(tmp_path / "hop.gif").n_frames == np.argmax(steps["terminals"]) // 5 + 1


def test_unstable_simulation_is_reset_counted_and_not_stored(tmp_path, monkeypatch):
    from exjax.envs.physics.locomotion import D4RLWalker

    def randomize_unstable(self, model, data, rng):
        data.qvel[3] = 1e9 * (rng.uniform() < 0.3)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(D4RLWalker, "randomize", randomize_unstable)
    exjax.run(make_small_config(env="d4rl:walker2d", reward__name="random"), "run", False)
    rows, steps = RunDirectory("run").read_rows(), d4rl_writer.from_buffer(exjax.load("run").buffer)
    assert 0 < sum(row["unstable_steps"] for row in rows) == 400 - len(steps["rewards"])
    assert 0 < rows[-1]["unstable_episodes"] < 10
    assert all(np.isfinite(column).all() for column in steps.values())


class NondeterministicEnv(gymnasium.Env):
    """Observes its step count and unseeded noise, and truncates after 7 steps."""

    observation_space = spaces.Dict(noise=spaces.Box(0, 1), time=spaces.Box(0, 9))
    action_space = spaces.Box(2, 4)
    noise = np.random.default_rng(0)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.sample_obs(), {}

    def step(self, action):
        self.time += 1
        return self.sample_obs(), float(action[0]), False, self.time == 7, {}

    def sample_obs(self):
        return {"noise": self.noise.random(1, "f"), "time": np.array([self.time], "f")}


gymnasium.register("Nondeterministic-v0", NondeterministicEnv, disable_env_checker=True)


@pytest.mark.slow
def test_gymnasium_steps_match_reference_and_resume_by_replay(tmp_path):
    config = make_small_config(env="gymnasium:Pendulum-v1", seeds=(0, 1))
    summary = exjax.run(config, tmp_path / "uninterrupted", False)
    assert not exjax.load(tmp_path / "uninterrupted").env._pool._cached
    exjax.run(config | {"steps": 220}, tmp_path / "resumed", False)
    assert exjax.run(config, tmp_path / "resumed", False) == summary
    assert_identical(
        load_loop_state(tmp_path / "uninterrupted", 1), load_loop_state(tmp_path / "resumed", 1)
    )

    exjax.rollout(tmp_path / "uninterrupted", tmp_path / "steps.h5", episodes=3)
    steps, reference = read_hdf5(tmp_path / "steps.h5"), gymnasium.make("Pendulum-v1")
    reference.reset(seed=int(steps["infos/reset_seed"][-1]))
    for row in range(40, 60):
        obs, reward, *_ = reference.step(2 * steps["actions"][row])
        np.testing.assert_allclose(steps["next_observations"][row], obs, atol=1e-6)
        assert steps["rewards"][row] == pytest.approx(reward, rel=1e-6)


def test_irreproducible_gymnasium_episode_is_aborted_on_resume(tmp_path):
    config = make_small_config(env="gymnasium:Nondeterministic-v0", reward__name="random")
    exjax.run(config | {"steps": 200}, tmp_path, False)
    exjax.run(config, tmp_path, False)
    assert [row["unstable_steps"] for row in RunDirectory(tmp_path).read_rows()] == [0, 0, 4, 0]
    steps = d4rl_writer.from_buffer(exjax.load(tmp_path).buffer)
    np.testing.assert_array_equal(steps["next_observations"][:, 1], steps["observations"][:, 1] + 1)
    assert (steps["next_observations"][:, 1].max(), steps["terminals"].any()) == (7, False)
    np.testing.assert_allclose(steps["rewards"], 3 + steps["actions"][:, 0], atol=1e-6)


def test_reregistered_gymnasium_env_invalidates_cache():
    config = make_small_config(env="gymnasium:Again-v0")
    envs = []
    for cls in (
        NondeterministicEnv,
        NondeterministicEnv,
        type("Edited", (NondeterministicEnv,), {}),
    ):
        gymnasium.registry["Again-v0"] = gymnasium.envs.registration.EnvSpec("Again-v0", cls)
        envs.append(build_experiment(config).env)
    assert envs[0] is envs[1] is not envs[2]


def test_documented_custom_environment_trains(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text().partition("## An environment")[2]
    source = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    command = re.findall(r"```sh\nexjax (.*?)\n```", page, re.DOTALL)[0].split()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_env.py").write_text(source)
    flags = [flag for flag in format_flags() if not flag.startswith("--config.env=")]
    assert main([*command, *flags]) == 0

    (tmp_path / "wrong.py").write_text(source.replace("obs_size=2", "obs_size=3"))
    with pytest.raises(exjax.InputError, match=r"is float32\[2\], expected float32\[3\]"):
        exjax.make_env("wrong.py:Puck")
    monkeypatch.chdir(ROOT)
    assert exjax.rollout(tmp_path / "runs" / "puck", tmp_path / "steps.h5", episodes=2) == 40


@dataclasses.dataclass
class ShortEpisodeEnv(Env):
    """A user-style environment: a dataclass, with weak types and early termination."""

    steps: int = 2
    spec = Spec(obs_size=1, action_size=1, episode_length=1000)

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, state, action):
        state += 1 + 0 * action[0]
        return state, Outcome(state[None], 1.0, state == self.steps)


def test_user_env_with_short_episodes_stores_every_step(tmp_path):
    summary = exjax.run(
        make_small_config(env="test_environments:ShortEpisodeEnv", reward__name="random"),
        tmp_path,
        False,
    )
    assert summary["metrics"] == {"return": [2.0]}
    assert exjax.export(tmp_path, tmp_path / "steps.h5") == 400


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dmc:walker_wlak", {}, "did you mean 'dmc:walker_walk'"),
        ("dcm:walker_walk", {}, "did you mean 'dmc:walker_walk'"),
        ("dmc:walker_walk", {"bodies": "held_out"}, "has one body"),
        ("dmc:walker_mass", {"bodies": "heldout"}, "did you mean 'held_out'"),
        ("dmc:walker_walk", {"episode_length": 0}, "at least 1"),
        ("dmc:walker_walk", {"physics": "warp"}, "choose from c, mjx"),
        ("maze:square_a", {"physics": "c"}, "has no setting 'physics'"),
        ("gymnasium:CartPole-v1", {}, r"action is Discrete\(2\)"),
        ("gymnasium:Pendulm-v1", {}, "Did you mean: `Pendulum`"),
        ("gymnasium:Nondeterministic-v0", {}, "set episode_length"),
        ("brax:ants", {}, "did you mean 'ant'"),
        ("brax:swimmer", {}, "does not run on MJX"),
    ],
)
def test_make_env_rejects_invalid_name_or_option(name, options, message):
    with pytest.raises(exjax.InputError, match=message):
        exjax.make_env(name, **options)


def test_missing_extra_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(exjax.InputError, match=r"pip install '.\[dmc\]'"):
        exjax.make_env("dmc:walker_walk")


@pytest.mark.slow
def test_brax_steps_match_reference():
    env = exjax.make_env("brax:inverted_pendulum")
    keys, actions = jax.random.split(make_key(0)), np.array([[0.5], [-1.0]], "f")
    states, obs = jax.jit(jax.vmap(env.reset))(keys)
    outcome = jax.jit(jax.vmap(env.step))(states, actions)[1]
    reference = jax.jit(env._env.step)(jax.tree.map(lambda x: x[1], states), actions[1])
    assert not np.allclose(*obs)
    np.testing.assert_allclose(outcome.obs[1], reference.obs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_config",
    [{"env": "d4rl:hopper", "physics": "mjx"}, {"env": "brax:inverted_pendulum"}],
    ids=str,
)
def test_agent_learns_task_with_on_device_physics(env_config, tmp_path):
    config = env_config | {
        **{"seeds": (0, 1), "group_size": 2, "steps": 12_000, "num_envs": 8, "warmup": 1000},
        **{"episode_length": 200, "capacity": 12_000, "batch_size": 128, "finished_only": False},
        "inputs": {"standardize": True},
        "agent": {"name": "ddpg", "actor_width": 64, "critic_width": 64, "learning_rate": 1e-3},
        "reward": {"name": f"{ROOT}/tests/helpers.py:TaskReward"},
    }
    returns = exjax.run(config, tmp_path, False)["metrics"]["return"]
    random_returns = [
        row["train_return"] for row in RunDirectory(tmp_path).read_rows() if row["step"] == 1000
    ]
    assert min(returns) > 5 * max(random_returns)
    if "physics" in env_config:
        assert min(exjax.evaluate(tmp_path, {"physics": "c"})["metrics"]["return"]) > 5 * max(
            random_returns
        )
