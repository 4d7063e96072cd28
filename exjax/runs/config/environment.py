"""The environment settings, and the construction of an environment from them."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import MinLen
from pydantic import AfterValidator, PlainValidator
from pydantic_core import PydanticCustomError

from exjax.envs.base import Env
from exjax.envs.coverage_settings import CoverageConfig
from exjax.envs.registry import make_env
from exjax.envs.reward_function import load_reward_function
from exjax.envs.reward_replacement import with_reward_function
from exjax.errors import InputError
from exjax.runs.config import validation
from exjax.settings import Count, Positive, Settings

#: The settings that a run takes over together with another run's `env`.
INHERITED_ENV_KEYS = ("env_kwargs", "observation_keys", "coverage")
#: The settings that change neither a transition nor the environment's own reward.
NEUTRAL_ENV_KEYS = (
    *("reward_function", "reference_returns", "episode_length"),
    *("physics", "bin_size", "coverage"),
)

Masses = Annotated[tuple[Positive, ...], MinLen(1)]


def _convert_to_json(value: Any) -> Any:
    """Returns `value` as JSON would load it, so that a reopened run passes the same arguments."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise PydanticCustomError("json", "a run cannot store {value} as JSON", {"value": repr(value)})


def _validate_keyword_arguments(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise PydanticCustomError("mapping", "it should map argument names to values")
    return _convert_to_json(value or {})


def _split_keys(keys: tuple[str, ...] | str | None) -> tuple[str, ...] | None:
    """Splits text such as `a,b` from the command line."""
    return tuple(key.strip() for key in keys.split(",")) if isinstance(keys, str) else keys


KeywordArguments = Annotated[dict[str, Any], PlainValidator(_validate_keyword_arguments)]
ObservationKeys = Annotated[
    Annotated[tuple[str, ...], MinLen(1)] | str | None, AfterValidator(_split_keys)
]


def resolve_model_path(env_name: str) -> str:
    """Returns `env_name` with the file of any `mujoco:file` in it as an absolute path."""
    family, _, remainder = env_name.partition(":")
    if family == "pixels":
        return f"pixels:{resolve_model_path(remainder)}"
    return f"mujoco:{Path(remainder).expanduser().resolve()}" if family == "mujoco" else env_name


class EnvConfig(Settings):
    """Selects the environment. An option that is None keeps the environment's default."""

    #: A name that `exjax list` prints, or `file.py:Class`.
    env: Annotated[str, AfterValidator(resolve_model_path)]
    #: Arguments for `gymnasium.make`, or for a user's class.
    env_kwargs: KeywordArguments = dataclasses.field(default_factory=dict)
    #: The entries of a Dict observation that form the state, in order. None: all, with
    #: `desired_goal` only for a policy that learns the environment's own task.
    observation_keys: ObservationKeys = None
    coverage: CoverageConfig = CoverageConfig()  # Bins and goals over chosen observation entries.
    #: The task's reward as `file.py:name`, a JAX function (obs, action, next_obs) -> scalar.
    reward_function: str | Callable[..., Any] | None = None
    episode_length: Count | None = None  # The time limit of an episode, in steps.
    #: The returns that `normalized_score` maps to 0 and 100. A Minari dataset supplies its own.
    reference_returns: tuple[float, float] | None = None
    bin_size: Positive | None = None  # The side length of a coverage bin, in position units.
    physics: Literal["c", "mjx"] | None = None  # The MuJoCo backend.
    #: The mass variants that episodes sample from: a named set, or mass multipliers.
    bodies: Literal["training", "held_out", "all"] | Masses | None = None
    #: Multiply the walker's measured speed by its mass factor, as the published code does.
    mass_scales_speed: bool | None = None
    #: Add two geoms' margins, as MuJoCo does since 3.5. By default a contact has their maximum.
    sum_contact_margins: bool | None = None

    def check_consistency(self) -> None:
        if self.reference_returns and self.reference_returns[0] >= self.reference_returns[1]:
            raise InputError(f"reference_returns={self.reference_returns}: expected low < high")


def get_state_settings(config: Mapping[str, Any], env_name: Any) -> dict[str, Any]:
    """Returns the settings that give the policy of `config` the same state in another `env`."""
    keys = config.get("observation_keys")
    return {"observation_keys": keys} if keys and str(env_name).startswith("gymnasium:") else {}


_ENV_CACHE: dict[tuple[Any, ...], Env] = {}


def build_env(config: dict[str, Any]) -> Env:
    """Returns one object for equal settings, so that their runs share compiled programs."""
    env_config, options = validation.build_part(EnvConfig, config)
    # A stored config has the text of its maze, or the content hash of its MJCF model.
    env_source = config.get("env_source", {})
    source = env_source["text"] if env_source.get("env") == env_config.env else None
    reward_source = options.pop("reward_function")
    arguments = {key: options[key] for key in options.keys() - {"env", "reference_returns"}}
    env = make_env(env_config.env, config.get("num_envs", 1), source, **arguments)
    if env_config.reference_returns:
        vars(env)["return_scoring"] = dataclasses.replace(
            env.return_scoring, reference_returns=env_config.reference_returns
        )
    if reward_source is not None:
        env = with_reward_function(env, load_reward_function(reward_source, env.spec))
    settings = json.dumps(options | {"env": env_config.env, "physics": env.physics}, sort_keys=True)
    return _ENV_CACHE.setdefault((settings, env.definition, env.source, env.reward_function), env)
