"""Loads an offline run's dataset from a file or a run's buffer, or generates it for maze2d."""

import dataclasses
import functools
import sys
import zlib
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from exjax.agents.base import AnnotatedDataset, OfflineAgent
from exjax.agents.scripted import ShortestPathTable, WaypointController
from exjax.data import d4rl_writer, loading
from exjax.data.buffer import Buffer
from exjax.envs.base import Env
from exjax.envs.maze.maze2d import Maze2d
from exjax.envs.registry import make_env
from exjax.runs.config.experiment import Experiment
from exjax.runs.loaded_run import load
from exjax.runs.storage.run_directory import is_run
from exjax.training.evaluation import run_episodes
from exjax.training.offline import annotate_dataset
from exjax.types import PyTree
from exjax.utils.prng import make_key

GENERATED_EPISODE_COUNT = 16  # A generated dataset has this many episodes of equal length.


class ChecksummedDataset(NamedTuple):
    dataset: AnnotatedDataset
    checksum: int  # Of the buffer.
    annotations_checksum: int  # The annotations also depend on the agent's settings.


def load_dataset(
    source: str | Path, env: str | Env | None = None, seed: int | None = None
) -> Buffer:
    """Loads a D4RL or OGBench file, a Minari directory or id, or the buffer of a run's `seed`.

    With `env`, sizes are checked against it, and actions are rescaled from its range. In a file
    with no rewards, each reward is 0.
    """
    return _load_source(source, make_env(env) if isinstance(env, str) else env, seed)


def _load_source(
    source: str | Path, env: Env | None, seed: int | None, requires_rewards: bool = False
) -> Buffer:
    if not is_run(source):
        return loading.load_file(source, env, requires_rewards)
    with loading.annotate_errors(source):
        loaded_run = load(source, seed)
        if loaded_run.step < loaded_run.config["steps"]:
            print(
                f"exjax: dataset {source} is an unfinished run: seed {loaded_run.seed} is at step "
                f"{loaded_run.step:,} of {loaded_run.config['steps']:,}",
                file=sys.stderr,
            )
        return loading.load_table(d4rl_writer.from_buffer(loaded_run.buffer), str(source), env)


@functools.lru_cache(maxsize=1)
def generate_dataset(env: Maze2d, steps: int) -> Buffer:
    """Returns a dataset that, like a published one, is the same for every seed."""
    long_episode_env = Maze2d(env.name)
    long_episode_env.spec = dataclasses.replace(
        env.spec, episode_length=-(-steps // GENERATED_EPISODE_COUNT)
    )
    controller = WaypointController(timeout_steps=env.spec.episode_length)
    episodes = jax.jit(
        lambda path_table: run_episodes(
            long_episode_env, controller, path_table, make_key(0), GENERATED_EPISODE_COUNT
        )
    )(ShortestPathTable.from_env(env))
    return loading.load_table(d4rl_writer.from_episodes(episodes), "the generated data", env)


def load_seed_dataset(
    experiment: Experiment, seed: int | None, buffer_cache: MutableMapping[Any, Buffer]
) -> ChecksummedDataset:
    """Returns the dataset of `seed`. Runs that share `buffer_cache` share each buffer."""
    env, agent, source = experiment.env, experiment.agent, experiment.config["dataset"]
    assert isinstance(agent, OfflineAgent)
    if source is None:
        assert isinstance(env, Maze2d)
        buffer = generate_dataset(env, experiment.config["generated_steps"] or env.data_steps)
    else:
        requires_rewards = agent.uses_reward and not experiment.config.get("reward_function")
        key = source, id(env), seed, requires_rewards
        buffer = buffer_cache.get(key) or _load_source(source, env, seed, requires_rewards)
        buffer_cache[key] = buffer
    dataset = annotate_dataset(agent, buffer, env.spec)
    with loading.annotate_errors(source or "the generated data"):
        agent.check_data(dataset)
    # Only some environments' conventions add extras, which do not identify the data.
    checksum = compute_checksum(buffer.replace(steps=buffer.steps._replace(extras={})))
    return ChecksummedDataset(dataset, checksum, compute_checksum(dataset.annotations))


def compute_checksum(tree: PyTree) -> int:
    arrays = [np.ascontiguousarray(leaf).data for leaf in jax.tree.leaves(tree)]
    return functools.reduce(lambda total, array: zlib.crc32(array, total), arrays, 0)
