"""The resolved settings of a config, each with its description.

A setting's description is the comment at the end of its field, or else the `#:` lines above it.
A field that a subclass declares again without a comment keeps the description of its base class.
"""

import ast
import functools
import inspect
import io
import textwrap
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from exjax.agents.base import Heir, OfflineAgent
from exjax.envs.coverage_settings import CoverageConfig
from exjax.runs.config import validation
from exjax.runs.config.dataset import DatasetConfig
from exjax.runs.config.environment import EnvConfig
from exjax.runs.config.experiment import Experiment, RunConfig, build_experiment, resolve_method
from exjax.runs.config.inheritance import PretrainedConfig
from exjax.runs.config.loading import flatten_config, get_config_values, with_overrides
from exjax.runs.config.stored_spaces import SPACE_KEYS
from exjax.settings import Settings, get_field_types, is_settings
from exjax.training.online import OnlineLoopConfig

MAX_COLUMN_WIDTH = 48


class DescribedSetting(NamedTuple):
    key: str
    value: Any
    description: str


def describe_config(config: Any) -> list[DescribedSetting]:
    """Returns every setting of a config or a config name, including the defaults.

    If `pretrained` is required and unset, the settings inherited from it are omitted.
    """
    experiment, resolved = _resolve_config(get_config_values(config))
    descriptions = {"method": "The agent: a built-in name or `file.py:Class`."}
    for cls in (EnvConfig, RunConfig, OnlineLoopConfig, DatasetConfig, PretrainedConfig):
        descriptions |= get_descriptions(cls)
    descriptions |= dict(_iterate_descriptions(CoverageConfig(), "coverage."))
    descriptions |= dict(_iterate_descriptions(experiment.agent))
    return [
        DescribedSetting(key, value, descriptions.get(key, ""))
        for key, value in resolved.items()
        if key.partition(".")[0] not in ("env_source", *SPACE_KEYS)
    ]


def format_config(config: Any) -> str:
    """Returns one `key = value  # description` line per setting."""
    rows = [(f"{key} = {value!r}", text) for key, value, text in describe_config(config)]
    width = min(max(len(assignment) for assignment, _ in rows), MAX_COLUMN_WIDTH)
    return "\n".join(
        f"{assignment:{width}}  # {text}" if text else assignment for assignment, text in rows
    )


def get_descriptions(cls: type) -> dict[str, str]:
    """Returns the description of each field of the settings class `cls` that has one."""
    comments: dict[str, str] = {}
    for base in filter(is_settings, reversed(cls.__mro__)):
        comments |= _read_field_comments(base)
    return {name: comments[name] for name in get_field_types(cls) if name in comments}


def _resolve_config(values: dict[str, Any]) -> tuple[Experiment, dict[str, Any]]:
    """Builds the experiment, with a placeholder for an unset `pretrained` or `dataset`."""
    method, _ = resolve_method(values)
    if issubclass(method, Heir) and not any(map(values.get, ("pretrained", "scratch", "reward"))):
        experiment = build_experiment(with_overrides(values, {"reward.name": "exdm"}))
        inherited = tuple(f"{key}." for key in method.inherited_keys)
        resolved = _flatten_settings(experiment)
        return experiment, {k: v for k, v in resolved.items() if not f"{k}.".startswith(inherited)}
    needs_dataset = issubclass(method, OfflineAgent) and "maze2d" not in str(values.get("env"))
    if needs_dataset and values.get("dataset") is None:
        placeholder = Path("dataset").resolve()
        experiment = build_experiment(
            # Assigning `env` keeps the placeholder from replacing it.
            values | {"dataset": placeholder, "env": values.get("env")},
            {placeholder: build_experiment("exdm_maze")},
        )
        return experiment, _flatten_settings(experiment) | {
            "dataset": None,
            "env": values.get("env"),
        }
    experiment = build_experiment(values)
    return experiment, _flatten_settings(experiment)


def _flatten_settings(experiment: Experiment) -> dict[str, Any]:
    """`env_kwargs` stays one value, so that it is listed even if it is empty."""
    config = experiment.config
    return flatten_config(config | {"env_kwargs": None}) | {"env_kwargs": config["env_kwargs"]}


def _iterate_descriptions(settings: Settings, prefix: str = "") -> Iterator[tuple[str, str]]:
    cls = type(settings)
    descriptions = get_descriptions(cls)
    for key, name in validation.get_config_keys(cls).items():
        description = descriptions.get(name, "")
        if choice := validation.get_choice(cls, key):
            yield f"{prefix}{key}.name", f"{description} One of {', '.join(choice.known)}.".strip()
        if isinstance(child := getattr(settings, name), Settings):
            yield from _iterate_descriptions(child, f"{prefix}{key}.")
        else:
            yield prefix + key, description


@functools.cache
def _read_field_comments(cls: type) -> Mapping[str, str]:
    try:
        source = textwrap.dedent(inspect.getsource(cls))
    except OSError, TypeError:  # A class defined in an interactive session has no source.
        return {}
    leading_comments: dict[int, str] = {}
    trailing_comments: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line, text = token.start[0], token.string.lstrip("#:").strip()
            if token.line.lstrip().startswith("#:"):
                leading_comments[line] = f"{leading_comments.get(line - 1, '')} {text}".strip()
            else:
                trailing_comments[line] = text
    definition = next(node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    comments = {
        ast.unparse(node.target): trailing_comments.get(node.end_lineno or 0)
        or leading_comments.get(node.lineno - 1)
        for node in definition.body
        if isinstance(node, ast.AnnAssign)
    }
    return {name: text for name, text in comments.items() if text}
