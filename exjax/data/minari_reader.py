"""Reads Minari datasets, which store separate arrays for each episode."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exjax.data import minari_metadata
from exjax.data.episode_arrays import EpisodeArrays, allocate_aligned_array
from exjax.data.hdf5_columns import get_column, open_hdf5, read_floats, read_numbers
from exjax.envs.spaces import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    MAX_ACTION_BOUND,
    ActionCodec,
    Entry,
    KeyPath,
    ObservationCodec,
)
from exjax.errors import InputError
from exjax.utils import imports

TUPLE_KEY_PREFIX = "_index_"


def read_dataset(
    path: Path,
    observation_codec: ObservationCodec | None = None,
    action_codec: ActionCodec | None = None,
    observation_keys: Sequence[str] | None = None,
) -> EpisodeArrays:
    """Reads a dataset's directory or HDF5 file. Actions stay in their own units.

    A codec that is None is built from the recorded space, with any `observation_keys`.
    """
    metadata = minari_metadata.read_metadata(path)
    with _open_episodes(path, metadata) as episodes:
        length = np.array([len(get_column(episode, "terminations")) for episode in episodes], int)
        if not length.any():
            raise InputError("the dataset has no steps")
        example = episodes[int(np.argmax(length > 0))]
        example_obs, example_action = (
            _read_nested(example, key) for key in ("observations", "actions")
        )
        observation_codec = observation_codec or _create_observation_codec(
            metadata.observation_space, example_obs, observation_keys
        )
        recorded_action_codec = _create_action_codec(metadata.action_space)
        action_codec = action_codec or recorded_action_codec
        is_nested = not isinstance(example_action, np.ndarray)
        action_entries = (
            action_codec.entries
            if action_codec and is_nested
            else tuple(_iterate_entries(example_action))
        )
        # An `ObservationCodec` flattens without rescaling.
        arrays = _read_episodes(
            episodes, length, observation_codec, ObservationCodec(action_entries)
        )
    return arrays._replace(
        observation_codec=observation_codec,
        action_codec=recorded_action_codec,
        has_integer_actions=not metadata.action_space
        and any(np.dtype(entry.dtype).kind != "f" for entry in action_entries),
    )


@contextlib.contextmanager
def _open_episodes(path: Path, metadata: minari_metadata.MinariMetadata) -> Iterator[list[Any]]:
    """Yields a mapping for each episode. Only formats other than HDF5 need `minari`."""
    if path.is_dir():
        path = minari_metadata.find_data_directory(path) / minari_metadata.MAIN_FILE
    if path.is_file():
        with open_hdf5(path) as file:
            indices = sorted(int(name[8:]) for name in file if name.startswith("episode_"))
            yield [file[f"episode_{index}"] for index in indices]
        return
    if not (metadata.observation_space and metadata.action_space):
        # Minari would import the entry point in `env_spec` to get the spaces.
        raise InputError("metadata.json has no observation_space or no action_space")
    imports.require_package("minari", extra="minari")
    from minari import MinariDataset

    try:
        episodes = [vars(episode) for episode in MinariDataset(path.parent)]
    except (OSError, LookupError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"Minari cannot read the dataset: {error!r}") from error
    yield episodes


def _read_episodes(
    episodes: Sequence[Any],
    length: np.ndarray,
    observation_codec: ObservationCodec,
    action_flattener: ObservationCodec,
) -> EpisodeArrays:
    row_count, episode_count = int(length.sum()), int(np.count_nonzero(length))
    arrays = EpisodeArrays(
        obs=allocate_aligned_array(row_count, observation_codec.size),
        action=allocate_aligned_array(row_count, action_flattener.size),
        reward=allocate_aligned_array(row_count),
        length=length[length > 0],
        last_obs=allocate_aligned_array(episode_count, observation_codec.size),
        terminated=np.zeros(episode_count, bool),
        has_rewards=any("rewards" in episode for episode in episodes),
    )
    arrays.reward[:] = 0
    stops = np.cumsum(length)
    for slot, index in enumerate(np.flatnonzero(length).tolist()):
        episode, step_count = episodes[index], int(length[index])
        span = slice(stops[index] - step_count, stops[index])
        try:
            obs = _read_vectors(episode, "observations", observation_codec, step_count + 1)
            arrays.action[span] = _read_vectors(episode, "actions", action_flattener, step_count)
            arrays.terminated[slot] = read_numbers(episode["terminations"], "terminations")[-1]
            if arrays.has_rewards:
                rewards = get_column(episode, "rewards", step_count)
                arrays.reward[span] = read_numbers(rewards, "rewards")
        except InputError as error:
            raise InputError(f"episode {index}: {error}") from error
        arrays.obs[span], arrays.last_obs[slot] = obs[:-1], obs[-1]
    return arrays


def _read_vectors(episode: Any, key: str, codec: ObservationCodec, row_count: int) -> np.ndarray:
    vectors = codec.encode(_read_nested(episode, key), np.float64)
    if vectors.shape != (row_count, codec.size):
        raise InputError(f"{key!r} has shape {vectors.shape}, expected {(row_count, codec.size)}")
    return read_floats(vectors, key)


def _read_nested(group: Any, key: str) -> Any:
    """Returns `group[key]` as an array, or as dictionaries and tuples of arrays."""
    if key not in group:
        raise InputError(f"missing key {key!r}; found {', '.join(group) or 'no keys'}")
    node = group[key]
    if isinstance(node, tuple):
        return node
    if not isinstance(node, Mapping):
        return np.asarray(node)
    if f"{TUPLE_KEY_PREFIX}0" in node:
        return tuple(_read_nested(node, f"{TUPLE_KEY_PREFIX}{index}") for index in range(len(node)))
    return {name: _read_nested(node, name) for name in node}


def _iterate_entries(value: Any, path: KeyPath = ()) -> Iterator[Entry]:
    """Yields an entry for each [step, ...] array in `value`, with dictionary keys sorted."""
    if isinstance(value, np.ndarray):
        yield Entry(path, value.shape[1:], value.dtype.name)
        return
    for key in sorted(value) if isinstance(value, dict) else range(len(value)):
        yield from _iterate_entries(value[key], (*path, key))


def _is_vector_space(space: dict[str, Any]) -> bool:
    """Such a space needs no Gymnasium object, so neither `minari` nor `gymnasium` is imported."""
    return space.get("type") == "Box" and np.size(space.get("shape", ())) == 1


def _create_observation_codec(
    space: dict[str, Any] | None, example: Any, keys: Sequence[str] | None
) -> ObservationCodec:
    if space and (keys or not _is_vector_space(space)):
        return ObservationCodec.from_space(minari_metadata.deserialize_space(space), keys)
    if keys:
        raise InputError("observation_keys needs an observation_space in metadata.json")
    if isinstance(example, dict) and ACHIEVED_GOAL in example:
        example = {key: value for key, value in example.items() if key != DESIRED_GOAL}
    return ObservationCodec(tuple(_iterate_entries(example)))


def _create_action_codec(space: dict[str, Any] | None) -> ActionCodec | None:
    """Returns None if the bounds are unknown or infinite, and so have to be inferred."""
    if not space:
        return None
    if not (_is_vector_space(space) and str(space.get("dtype")).startswith("float")):
        return ActionCodec.from_space(minari_metadata.deserialize_space(space))
    try:
        bounds = np.array([space["low"], space["high"]], float)
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"invalid action_space in metadata.json: {error!r}") from error
    return ActionCodec.from_bounds(*bounds) if (np.abs(bounds) < MAX_ACTION_BOUND).all() else None
