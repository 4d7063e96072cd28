"""The config keys that record an environment's spaces, and the check that they are unchanged."""

import itertools
from collections.abc import Mapping
from typing import Any

from exjax.envs.base import Env
from exjax.envs.goal_map import GoalMap
from exjax.envs.spaces import ActionCodec, Entry, ObservationCodec
from exjax.envs.spec_only import SpecOnlyEnv
from exjax.errors import InputError, format_error
from exjax.types import Spec

SPACE_KEYS = ("observation_codec", "action_codec", "env_spec", "goal_map")
#: The fields of `Spec` that `env_spec` holds. An environment with codecs sets no others.
SPEC_FIELDS = ("obs_size", "action_size", "episode_length", "terminates", "angles")


def describe_spaces(env: Env) -> dict[str, Any]:
    """Returns the values of `SPACE_KEYS`. An environment without codecs has none."""
    values = describe_codecs(env.observation_codec, env.action_codec)
    if values and not isinstance(env, SpecOnlyEnv):  # That can always be built.
        values["env_spec"] = {name: getattr(env.spec, name) for name in SPEC_FIELDS}
    if env.goal_task and (goal_map := env.goal_task.get_goal_map()):
        values["goal_map"] = goal_map._asdict()
    return values


def describe_codecs(
    observation_codec: ObservationCodec | None, action_codec: ActionCodec | None
) -> dict[str, Any]:
    codecs = {"observation_codec": observation_codec, "action_codec": action_codec}
    return {key: codec.to_json() for key, codec in codecs.items() if codec is not None}


def read_codecs(config: Mapping[str, Any]) -> tuple[ObservationCodec | None, ActionCodec | None]:
    observation, action = config.get("observation_codec"), config.get("action_codec")
    try:
        return (
            ObservationCodec.from_json(observation) if observation else None,
            ActionCodec.from_json(action) if action else None,
        )
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"observation_codec or action_codec is malformed: {format_error(error)}"
        ) from error


def read_spec(config: Mapping[str, Any]) -> Spec | None:
    fields = config.get("env_spec")
    return Spec(**fields | {"angles": tuple(fields["angles"])}) if fields else None


def read_goal_map(config: Mapping[str, Any]) -> GoalMap | None:
    return GoalMap(**config["goal_map"]) if config.get("goal_map") else None


def check_spaces_match(stored_config: Mapping[str, Any], env: Env) -> None:
    """Raises `InputError` if a codec in `stored_config` differs from that of `env`."""
    current_codecs = env.observation_codec, env.action_codec
    for kind, stored, current in zip(
        ("observation", "action"), read_codecs(stored_config), current_codecs, strict=True
    ):
        if stored is None or current is None:
            continue
        for old_entry, new_entry in itertools.zip_longest(stored.entries, current.entries):
            if old_entry != new_entry:
                raise InputError(
                    f"the {kind} space of {stored_config['env']} has changed since the run began: "
                    f"{_format_entry(old_entry)} is now {_format_entry(new_entry)}"
                )


def _format_entry(entry: Entry | None) -> str:
    if entry is None:
        return "no entry"
    parts = [f"{entry.name!r}" if entry.path else "", f"{entry.dtype}{list(entry.shape)}"]
    if entry.low:
        parts.append(f"from {list(entry.low)} to {list(entry.high)}")
    if entry.category_counts:
        parts.append(f"of {list(entry.category_counts)} values from {list(entry.category_starts)}")
    return " ".join(filter(None, parts))
