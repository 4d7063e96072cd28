"""The environment, memory check and warnings that `evaluate` and `rollout` share."""

import sys
from collections.abc import Mapping
from typing import Any

from exjax.envs.base import Env
from exjax.envs.spec_only import SpecOnlyEnv
from exjax.envs.unavailable import UnavailableEnv
from exjax.errors import InputError, make_unknown_name_error
from exjax.runs.config import stored_spaces, validation
from exjax.runs.config.environment import EnvConfig, build_env, get_state_settings
from exjax.runs.config.loading import with_overrides
from exjax.runs.loaded_run import LoadedRun
from exjax.training import memory_estimate


def build_episode_env(
    loaded_run: LoadedRun | None, overrides: Mapping[str, Any], extra_keys: tuple[str, ...] = ()
) -> Env:
    """Returns the run's environment with `overrides` applied.

    They may contain environment settings and `extra_keys`. A different `env` has its own defaults,
    except for `observation_keys`.
    """
    valid_keys = [*validation.get_config_keys(EnvConfig), *extra_keys]
    for key in sorted(
        {key.partition(".")[0] for key in overrides.keys() - extra_keys} - {*valid_keys}
    ):
        raise make_unknown_name_error("setting for new episodes:", key, valid_keys)
    if loaded_run is None:
        if "env" not in overrides:
            raise InputError("a rollout with no run needs an environment; pass --env")
        return build_env(with_overrides({}, overrides))
    if isinstance(loaded_run.env, UnavailableEnv):  # Its code may not be allowed to execute.
        raise InputError(loaded_run.env.reason)
    config = loaded_run.config
    env_name = overrides.get("env", config["env"])
    defaults = config if env_name == config["env"] else get_state_settings(config, env_name)
    env = build_env(with_overrides(defaults, overrides))
    if env_name == config["env"]:
        stored_spaces.check_spaces_match(config, env)
    loaded_run.env.spec.check_matches(
        env.spec, f"a policy for {config['env']} cannot act in {env_name}"
    )
    if isinstance(loaded_run.env, SpecOnlyEnv):
        loaded_run.env.check_action_units(env, env_name)
    return env


def check_episode_memory(episode_bytes: int, description: str) -> None:
    """Raises `InputError` unless `episode_bytes` fit twice: on the device, and on the host."""
    required_bytes, available_bytes = 2 * episode_bytes, memory_estimate.get_available_bytes()
    if required_bytes > available_bytes:
        raise InputError(
            f"{description} needs about {memory_estimate.format_bytes(required_bytes)} of memory, "
            f"and {memory_estimate.format_bytes(available_bytes)} is free"
        )


def print_warning(message: str) -> None:
    print(f"exjax: {message}", file=sys.stderr)
