"""Small environments and configs that several tests share."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax.agents.explorer import Explorer
from exjax.envs.base import Env, Outcome
from exjax.learners.ddpg import DDPG
from exjax.rewards.base import Reward
from exjax.rewards.random import ZeroReward
from exjax.runs.config.loading import with_overrides
from exjax.training.online import OnlineLoop, OnlineLoopConfig
from exjax.types import Spec
from exjax.utils.prng import make_key

ROOT = Path(__file__).parent.parent
GOAL_MAZE = f"maze:{ROOT / 'tests' / 'goal_maze.txt'}"
STUB_FILE = ROOT / "tests" / "stub_agent.py"
SMALL_OVERRIDES = {
    "env": "maze:square_a",
    "steps": 400,
    "num_envs": 4,
    "warmup": 100,
    "updates_per_step": 0.125,
    "capacity": 2000,
    "episode_length": 20,
    "batch_size": 24,
    "log_every": 100,
    "inputs.frequencies": 2,
    "agent.actor_width": 8,
    "agent.critic_width": 8,
    "reward.shared.width": 8,
    "reward.shared.features": 4,
}


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RANDOM_AGENT = Explorer(learner=DDPG(actor_width=2, critic_width=2), reward=ZeroReward())


def make_small_config(base="exdm_maze", **overrides):
    """Returns a config that trains in milliseconds. In `overrides`, `__` stands for a dot."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return with_overrides(exjax.load_config(base), SMALL_OVERRIDES | overrides)


def make_finetuning_config(base, pretrained, **overrides):
    """Returns a small fine-tuning config in the maze of the `pretrained` fixture."""
    loop = {key: value for key, value in SMALL_OVERRIDES.items() if "." not in key}
    inputs = {"env": GOAL_MAZE, "pretrained": pretrained, "eval_every": 100}
    return with_overrides(exjax.load_config(base), loop | inputs | overrides)


def train_agent(env, agent, iterations, seed=0, **loop_config):
    loop = OnlineLoop(env, OnlineLoopConfig(**{"warmup": 20, "capacity": 5000} | loop_config))
    return jax.jit(
        lambda s: loop.run_iterations(agent, loop.init(agent, make_key(s)), 0, iterations)
    )(seed)


def create_stub_config(**overrides):
    """Returns a config whose agent and environment compile in a fraction of a second."""
    loop = {"steps": 4, "log_every": 4, "eval_every": 4, "warmup": 0, "updates_per_step": 1.0}
    code = {"method": f"{STUB_FILE}:StubAgent", "env": f"{STUB_FILE}:StubEnv"}
    return code | loop | {"capacity": 40, "eval_episodes": 1} | overrides


def read_directory(directory):
    """Returns every path under `directory`, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_refused(config, workdir, message):
    contents_before = read_directory(workdir)
    with pytest.raises(exjax.InputError, match=message):
        exjax.run(config, workdir, False)
    assert read_directory(workdir) == contents_before


def format_flags(**overrides):
    return [f"--config.{key}={value}" for key, value in (SMALL_OVERRIDES | overrides).items()]


def build_command(*arguments):
    return [sys.executable, "-m", "exjax", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def write_experiment(directory, stages):
    (path := directory / "experiment.py").write_text(f"def get_stages():\n    return {stages!r}\n")
    return path


def find_shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference file {name} is not beside this checkout")
    return path


def load_reference_data(name):
    return json.loads(find_shared_file(name).read_text())


def get_named_leaves(tree):
    def convert_to_numpy(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return {
        jax.tree_util.keystr(path): convert_to_numpy(x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def assert_identical(first, second):
    np.testing.assert_equal(get_named_leaves(first), get_named_leaves(second))


def load_loop_state(workdir, seed):
    loaded_run = exjax.load(workdir, seed)
    return loaded_run._checkpoints.load(loaded_run.step, loaded_run._shapes)


class TaskReward(Reward):
    def reward(self, state, batch, key):
        return batch.reward


class StepCounterEnv(Env):
    """The observation is (a random episode id, the step index), and each reward is 1."""

    def __init__(self, length=5, terminates=False, poisoned_step=None, labelled=True):
        self.length, self.poisoned_step, self.labelled = length, poisoned_step, labelled
        self.spec = Spec(2, 1, length, terminates)

    def reset(self, key):
        obs = jnp.array([self.labelled * jax.random.uniform(key), 0.0])
        return obs, obs

    def step(self, state, action):
        state = obs = state.at[1].add(1)
        if self.poisoned_step is not None:
            nonfinite_value = jnp.where(state[0] < 0.15, jnp.inf, jnp.nan)
            obs = jnp.where(
                (state[0] < 0.3) & (state[1] == self.poisoned_step), nonfinite_value, obs
            )
        terminated = self.spec.terminates & (state[1] == self.length)
        return state, Outcome(obs, jnp.float32(1), terminated)
