"""Reads stored Gymnasium runs that have no `observation_keys`, and observed every entry."""

import contextlib
from collections.abc import Mapping
from typing import Any

from exjax.envs.registry import make_env
from exjax.errors import InputError
from exjax.types import Spec
from exjax.utils import imports


def migrate_observation_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Keeps `desired_goal` in the state. The caller must have checked the code in `config`."""
    if not _observes_every_entry(config):
        return config
    env: Any = make_env(config["env"], episode_length=config.get("episode_length"))
    return config | {"observation_keys": [*env.observation_space]} if env.goal_task else config


def compute_flattened_spec(config: Mapping[str, Any]) -> Spec | None:
    """Returns such a run's spec, even if a codec refuses its spaces, as it does for an image."""
    if not _observes_every_entry(config):
        return None
    imports.require_package("gymnasium", extra="gymnasium")
    import gymnasium

    name = config["env"].removeprefix("gymnasium:")
    try:
        instance = gymnasium.make(name, max_episode_steps=config.get("episode_length"))
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"{config['env']}: {error}") from error
    with contextlib.closing(instance):
        return Spec(
            gymnasium.spaces.flatdim(instance.observation_space),
            gymnasium.spaces.flatdim(instance.action_space),
            instance.spec.max_episode_steps,
        )


def _observes_every_entry(config: Mapping[str, Any]) -> bool:
    return "observation_keys" not in config and str(config.get("env")).startswith("gymnasium:")
