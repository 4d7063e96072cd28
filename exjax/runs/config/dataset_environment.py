"""Selects the environment of an offline run, which its dataset may supply."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exjax.data import loading, minari_metadata
from exjax.errors import InputError
from exjax.runs.config import minari_environment, stored_spaces, user_code, validation
from exjax.runs.config.dataset import DatasetConfig
from exjax.runs.config.environment import INHERITED_ENV_KEYS, EnvConfig, build_env
from exjax.runs.config.gymnasium_migration import migrate_observation_keys
from exjax.runs.config.provenance import get_provenance
from exjax.runs.storage.run_directory import RunDirectory, is_run

#: The settings that a source run's environment needs besides its name.
SOURCE_RUN_KEYS = (*INHERITED_ENV_KEYS, "sum_contact_margins", "reward_function")


def resolve_dataset_and_env(
    values: Mapping[str, Any], planned_configs: Mapping[Path, Mapping[str, Any]]
) -> dict[str, Any]:
    """Returns the absolute `dataset` path, and the environment settings that the dataset supplies.

    Unless the user set `env`, a run or a Minari dataset supplies its own. Any other dataset has to
    match a built-in config's `env`, and with `env=None` it gets a spec-only environment.
    """
    dataset_config, _ = validation.build_part(DatasetConfig, values)
    if dataset_config.dataset is None:
        return {}
    path = Path(dataset_config.dataset).expanduser().resolve()
    if path not in planned_configs:
        path = loading.resolve_dataset_path(dataset_config.dataset)
    resolved: dict[str, Any] = {"dataset": str(path)}

    if path in planned_configs or is_run(path):
        if _is_set_by_user(values, "env"):
            return resolved
        config = planned_configs.get(path) or RunDirectory(path).read_config()
        user_code.check_code_allowed(config, path)
        config = migrate_observation_keys(dict(config))
        resolved |= {key: config[key] for key in ("env", "env_source") if key in config}
        keys = (key for key in SOURCE_RUN_KEYS if not _is_set_by_user(values, key))
        return resolved | {key: config[key] for key in keys if config.get(key)}

    with loading.annotate_errors(path):
        is_minari = minari_metadata.is_minari_dataset(path)
        metadata = minari_metadata.read_metadata(path) if is_minari else None
    if _is_set_by_user(values, "env"):
        return resolved | (_get_scoring_settings(values, metadata) if metadata else {})
    if metadata and metadata.env_spec:
        return resolved | _resolve_minari_env(values, path, metadata)
    if values.get("env") is None:
        return resolved | _create_spec_only_settings(_read_interface(values, path))
    if str(values["env"]).startswith("d4rl:maze2d"):
        loading.check_maze_matches(path, build_env(dict(values)))
    return resolved


def _is_set_by_user(values: Mapping[str, Any], key: str) -> bool:
    return values.get(key) not in (None, {}) and get_provenance(values, key).kind != "preset"


def _read_interface(values: Mapping[str, Any], path: Path) -> loading.DatasetInterface:
    env_config, _ = validation.build_part(EnvConfig, {**values, "env": "none"})
    return loading.read_interface(path, env_config.observation_keys)


def _create_spec_only_settings(interface: loading.DatasetInterface) -> dict[str, Any]:
    codecs = stored_spaces.describe_codecs(interface.observation_codec, interface.action_codec)
    return {"env": f"none:{interface.obs_size}x{interface.action_size}"} | codecs


def _resolve_minari_env(
    values: Mapping[str, Any], path: Path, metadata: minari_metadata.MinariMetadata
) -> dict[str, Any]:
    """Returns the settings of the recorded environment, or else of a spec-only one."""
    interface = _read_interface(values, path)
    try:
        settings = minari_environment.create_env_settings(metadata.env_spec or {})
        if _is_set_by_user(values, "episode_length"):
            del settings["episode_length"]
        if _is_set_by_user(values, "env_kwargs") and isinstance(values["env_kwargs"], Mapping):
            settings["env_kwargs"] = settings["env_kwargs"] | dict(values["env_kwargs"])
        keys = ("episode_length", "observation_keys")
        spec = build_env({key: values.get(key) for key in keys} | settings).spec
        if (sizes := (spec.obs_size, spec.action_size)) != interface[:2]:
            raise InputError(f"its sizes are {sizes}, and the dataset's are {interface[:2]}")
    except Exception as error:  # An environment's constructor may raise anything.
        warnings.warn(
            f"{path}: the dataset's environment cannot be built, so the run has no evaluation "
            f"episodes: {error}; set env to evaluate",
            stacklevel=2,
        )
        return _create_spec_only_settings(interface)
    with contextlib.suppress(OSError):  # A read-only home directory must not prevent training.
        user_code.add_to_allowlist({"env": settings["env"]})
    return settings | _get_scoring_settings({**values, **settings}, metadata)


def _get_scoring_settings(
    values: Mapping[str, Any], metadata: minari_metadata.MinariMetadata
) -> dict[str, Any]:
    """Returns the dataset's `reference_returns`, if the run evaluates on the dataset's task."""
    env_id = (metadata.env_spec or {}).get("id")
    is_same_task = str(values["env"]).endswith(f":{env_id}") and not values.get("reward_function")
    if is_same_task and metadata.reference_returns and values.get("reference_returns") is None:
        return {"reference_returns": metadata.reference_returns}
    return {}
