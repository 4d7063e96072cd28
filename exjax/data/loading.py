"""Loads a D4RL, OGBench or Minari dataset into a `Buffer`."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from exjax.data import action_scaling, d4rl_reader, minari_metadata, minari_reader, npz_reader
from exjax.data.buffer import Buffer
from exjax.data.episode_arrays import EpisodeArrays, to_buffer
from exjax.data.hdf5_columns import open_hdf5
from exjax.envs.base import Env
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.spaces import ActionCodec, ObservationCodec
from exjax.errors import InputError

MINARI_ID = re.compile(r"[\w-]+(/[\w-]+)*-v\d+")
#: Data is from another maze if a larger fraction of `WALL_SAMPLE_SIZE` states is inside walls.
MAX_WALL_FRACTION, WALL_SAMPLE_SIZE = 0.05, 1024
ENV_HINT = "set env to the dataset's environment, or to None"


class DatasetInterface(NamedTuple):
    """What a policy for a dataset observes and outputs. A codec is None if it is unknown."""

    obs_size: int
    action_size: int
    observation_codec: ObservationCodec | None
    action_codec: ActionCodec | None


def resolve_dataset_path(source: str | Path) -> Path:
    """Returns the file or directory for `source`, which is a path or a Minari id."""
    path = Path(source).expanduser()
    with annotate_errors(source):
        if not path.exists() and MINARI_ID.fullmatch(str(source)):
            return minari_metadata.find_dataset_directory(str(source))
        if not path.exists():
            raise InputError("no such file or directory")
    return path.resolve()


def load_file(source: str | Path, env: Env | None, requires_rewards: bool = False) -> Buffer:
    """Loads a file or a Minari dataset. Missing rewards are 0, unless `requires_rewards`."""
    path = resolve_dataset_path(source)
    with annotate_errors(source):
        episodes = _read_episodes(path, str(source), env)
        if requires_rewards and not episodes.has_rewards:
            raise InputError(
                "missing key 'rewards', which this method needs; set reward_function, or use "
                "agent.name=bc or goal_planner"
            )
        return _create_buffer(episodes, str(source), env)


def load_table(table: Any, label: str, env: Env | None) -> Buffer:
    """Loads D4RL's columns from `table`, an open HDF5 file or a dictionary."""
    return _create_buffer(_read_table(table, label, env), label, env)


def read_interface(path: Path, observation_keys: Sequence[str] | None = None) -> DatasetInterface:
    """Returns the sizes and codecs of the dataset at `path`, for a run with no environment."""
    with annotate_errors(path), warnings.catch_warnings(action="ignore"):  # Loading repeats them.
        episodes = _read_episodes(path, str(path), None, observation_keys)
        action_codec = _select_action_codec(episodes, None)
    sizes = episodes.obs.shape[1], episodes.action.shape[1]
    return DatasetInterface(*sizes, episodes.observation_codec, action_codec)


def check_maze_matches(path: Path, env: Env) -> None:
    """Raises `InputError` if `env` is a maze, and the dataset at `path` is from another one."""
    if env.wall_map and env.wall_map.crosses_wall:
        with annotate_errors(path), warnings.catch_warnings(action="ignore"):
            episodes = _read_episodes(path, str(path), env)
            _check_sizes(episodes, env)
            if message := _describe_states_in_walls(episodes.obs, env):
                raise InputError(message)


@contextlib.contextmanager
def annotate_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _read_episodes(
    path: Path, label: str, env: Env | None, observation_keys: Sequence[str] | None = None
) -> EpisodeArrays:
    if minari_metadata.is_minari_dataset(path):
        codecs = (env.observation_codec, env.action_codec) if env else (None, None)
        return minari_reader.read_dataset(path, *codecs, observation_keys)
    if observation_keys:
        raise InputError("observation_keys needs Dict observations, and the file has flat ones")
    if path.suffix.lower() == ".npz":
        return _read_table(npz_reader.read_table(path), label, env)
    with open_hdf5(path) as file:
        return _read_table(file, label, env)


def _read_table(table: Any, label: str, env: Env | None) -> EpisodeArrays:
    conventions = _get_conventions(env)
    time_limit = env.spec.episode_length if env and conventions.has_time_limit else None
    return d4rl_reader.read_dataset(table, label, time_limit, conventions)


def _get_conventions(env: Env | None) -> DatasetConventions:
    return env.dataset_conventions if env else DatasetConventions(action_range=None)


def _select_action_codec(episodes: EpisodeArrays, env: Env | None) -> ActionCodec | None:
    """Returns the codec of the recorded actions, or None if they are already in [-1, 1]."""
    if episodes.has_normalized_actions:
        return None
    if env and env.action_codec:
        return env.action_codec
    if (bounds := _get_conventions(env).get_action_bounds(episodes.action.shape[1])) is not None:
        return ActionCodec.from_bounds(*bounds)
    if episodes.has_integer_actions:
        raise InputError(
            "'actions' has integers, and exjax needs continuous actions; if they are not "
            "discrete, store them as floats or set env"
        )
    # A spec-only `env` with no codec has always meant the data's own range.
    recorded_codec = None if env else episodes.action_codec
    return recorded_codec or action_scaling.infer_action_codec(episodes.action)


def _check_sizes(episodes: EpisodeArrays, env: Env) -> None:
    sizes = episodes.obs.shape[1], episodes.action.shape[1]
    if sizes != (expected_sizes := (env.spec.obs_size, env.spec.action_size)):
        is_nested = env.observation_codec and env.observation_codec.entries[0].path
        keys_hint = ", or observation_keys to the entries in the data" if is_nested else ""
        raise InputError(
            f"observations and actions have sizes {sizes}, and the environment's have "
            f"{expected_sizes}; {ENV_HINT}{keys_hint}"
        )


def _describe_states_in_walls(obs: np.ndarray, env: Env) -> str | None:
    """Returns a message if too many of `obs` are inside the walls of `env`."""
    if not (env.wall_map and env.wall_map.crosses_wall):
        return None
    positions = env.position(obs[np.linspace(0, len(obs) - 1, WALL_SAMPLE_SIZE, dtype=int)])
    fraction = np.mean(np.asarray(jax.vmap(env.wall_map.crosses_wall)(positions, positions)))
    if fraction <= MAX_WALL_FRACTION:
        return None
    return f"{fraction:.0%} of the states are inside the environment's walls; {ENV_HINT}"


def _create_buffer(episodes: EpisodeArrays, label: str, env: Env | None) -> Buffer:
    if env:
        _check_sizes(episodes, env)
        if validate_observations := env.dataset_conventions.validate_observations:
            validate_observations(episodes.last_obs)
    codec = _select_action_codec(episodes, env)
    if codec is None:
        np.clip(episodes.action, -1, 1, out=episodes.action)
    else:
        action_scaling.normalize_actions(episodes.action, codec, label)
    if env and (message := _describe_states_in_walls(episodes.obs, env)):
        if episodes.observation_codec:  # It records its own spaces, so it has another source.
            raise InputError(message)
        warnings.warn(f"{label}: {message}", stacklevel=2)
    return jax.device_put(to_buffer(episodes), may_alias=True)
