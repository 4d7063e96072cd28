"""Locates Minari datasets and parses their metadata. No code that it names is imported."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import h5py

from exjax.data.hdf5_columns import open_hdf5
from exjax.errors import InputError
from exjax.utils import imports

MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"


@dataclasses.dataclass(frozen=True)
class MinariMetadata:
    """Each dictionary is in Minari's serialized form. None stands for a missing field."""

    observation_space: dict[str, Any] | None = None
    action_space: dict[str, Any] | None = None
    #: The evaluation environment's `EnvSpec`, or else that of the recording environment.
    env_spec: dict[str, Any] | None = None
    reference_returns: tuple[float, float] | None = None


def find_dataset_directory(dataset_id: str) -> Path:
    imports.require_package("minari", extra="minari")
    from minari.storage import get_dataset_path

    if not (directory := get_dataset_path(dataset_id)).is_dir():
        raise InputError(f"no such file or local Minari dataset; run: minari download {dataset_id}")
    return directory


def find_data_directory(directory: Path) -> Path:
    """Returns the `data` directory of the only dataset at or below `directory`."""
    file_names = MAIN_FILE, METADATA_FILE
    for candidate in (directory / "data", directory):
        if any((candidate / name).is_file() for name in file_names):
            return candidate
    matches = sorted(
        {file.parent for name in file_names for file in directory.glob(f"**/data/{name}")}
    )
    if not matches:
        raise InputError("the directory contains neither a run nor a Minari dataset")
    if len(matches) > 1:
        names = ", ".join(str(match.parent.relative_to(directory)) for match in matches)
        raise InputError(f"it has {len(matches)} Minari datasets; set dataset to one of: {names}")
    return matches[0]


def is_minari_dataset(path: Path) -> bool:
    """Returns whether `path`, which is not a run, is a directory or has Minari's HDF5 layout."""
    if path.is_dir() or not h5py.is_hdf5(path):
        return path.is_dir()
    with open_hdf5(path) as file:
        return "episode_0" in file


def read_metadata(path: Path) -> MinariMetadata:
    """Returns the metadata of a dataset's directory or HDF5 file."""
    hdf5_path = find_data_directory(path) / MAIN_FILE if path.is_dir() else path
    json_path = hdf5_path.with_name(METADATA_FILE)
    try:
        if hdf5_path.name == MAIN_FILE and json_path.is_file():
            fields = json.loads(json_path.read_bytes())
        else:  # Minari 0.4 stores metadata as attributes.
            with open_hdf5(hdf5_path) as file:
                fields = dict(file.attrs)
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
        return MinariMetadata(
            _parse_object(fields, "observation_space"),
            _parse_object(fields, "action_space"),
            _parse_object(fields, "eval_env_spec") or _parse_object(fields, "env_spec"),
            _parse_reference_returns(fields),
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"invalid {METADATA_FILE}: {error}") from error


def deserialize_space(space: dict[str, Any]) -> Any:
    """Returns the Gymnasium space of a field of `MinariMetadata`."""
    imports.require_package("minari", extra="minari")
    from minari import serialization

    try:
        return serialization.deserialize_space(space)
    except (LookupError, ValueError, TypeError, AssertionError, NotImplementedError) as error:
        raise InputError(f"invalid space in {METADATA_FILE}: {error!r}") from error


def _parse_object(fields: dict[str, Any], key: str) -> dict[str, Any] | None:
    value = fields.get(key)
    value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict | None):
        raise ValueError(f"{key} is not a JSON object")
    return value


def _parse_reference_returns(fields: dict[str, Any]) -> tuple[float, float] | None:
    low, high = fields.get("ref_min_score"), fields.get("ref_max_score")
    if low is None or high is None:
        return None
    scores = float(low), float(high)
    return scores if 0 < scores[1] - scores[0] < math.inf else None
