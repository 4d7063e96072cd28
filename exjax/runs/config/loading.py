"""Loads config files and applies overrides. Importing this module does not import JAX."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ml_collections import ConfigDict

from exjax.errors import InputError, make_unknown_name_error
from exjax.runs.config import provenance, user_code
from exjax.runs.config.precedence import remove_shadowing_values
from exjax.runs.config.provenance import (
    Provenance,
    TrackedConfig,
    TrackedDict,
    copy_tracked,
    is_group,
)
from exjax.runs.storage.json_files import read_json
from exjax.utils import imports, registry

#: A built-in config's value adapts to the dataset or the environment. A stored value does not.
ADAPTED_KEYS = ("env", "eval_episodes")


@dataclasses.dataclass(frozen=True)
class ParsedText:
    """A command-line value such as `2024`. The type of its setting decides which form is used."""

    value: Any
    text: str


def load_config(name: str | Path) -> ConfigDict:
    """Loads a built-in config by name, a Python file with `get_config()`, or a JSON config.

    `NAME:variant` passes the variant, such as `paper`, to `get_config`.
    """
    if is_json := str(name).lower().endswith(".json"):
        # These import JAX.
        from exjax.runs.config.gymnasium_migration import migrate_observation_keys
        from exjax.runs.config.subclass_migration import migrate_subclass_settings
        from exjax.runs.storage.run_directory import extract_settings

        record = read_json(Path(name))
        values = convert_to_dict(extract_settings(record, Path(name)))
        # A file without a version was written by the user, who names its code in this call.
        if is_preset := "format_version" in record:
            user_code.check_code_allowed(values, name)
            values = convert_to_dict(migrate_observation_keys(migrate_subclass_settings(values)))
    else:
        values = convert_to_dict(call_file("config", str(name), registry.CONFIGS, "get_config"))
        is_preset = str(name).partition(":")[0] in registry.list_python_files(registry.CONFIGS)
    if is_preset:
        provenance.mark_preset(values)
    for key in values.keys() & ADAPTED_KEYS if is_json else ():
        values.provenance[key] = values.provenance[key]._replace(kind="literal")
    provenance.rank_assignments(values)
    return TrackedConfig(values)


def get_config_values(config: Any) -> dict[str, Any]:
    """Returns the settings of a config or a config name, as nested dictionaries."""
    return convert_to_dict(load_config(config) if isinstance(config, str | Path) else config)


def call_file(kind: str, name: str, builtin_directory: Path, function_name: str) -> Any:
    """Calls `function_name` in the file `name`, and passes the variant of `name:variant`."""
    file, _, variant = name.rpartition(":") if ":" in Path(name).name else (name, "", "")
    builtin_files = registry.list_python_files(builtin_directory)
    if file not in builtin_files and file == Path(file).stem:
        raise make_unknown_name_error(kind, file, builtin_files)
    function = getattr(imports.import_file(builtin_files.get(file, file)), function_name, None)
    if function is None:
        raise InputError(f"{file} does not define {function_name}()")
    if variant and not inspect.signature(function).parameters:
        raise InputError(f"{file} has no variants, so no {variant!r}")
    try:
        return function(variant) if variant else function()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{file}: {type(error).__name__}: {error}") from error


def select_variant(variant: str, **variants: dict[str, Any]) -> ConfigDict:
    """Returns `variants[variant]` as a config. Config files call this."""
    if variant not in variants:
        raise make_unknown_name_error("variant", variant, variants)
    return TrackedConfig(variants[variant])


def grid(config: Any, axes: Mapping[str, Any], **fixed: Any) -> dict[str, dict[str, Any]]:
    """Returns a named config for each combination of the values in `axes`."""
    base = get_config_values(config)
    runs: dict[str, dict[str, Any]] = {}
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        name_parts = [
            v.split(":")[-1] if isinstance(v, str) else f"{k}={v}" for k, v in point.items()
        ]
        name = re.sub(r"[^\w.,=+-]", "_", "-".join(name_parts)).lstrip(".-")
        if name in runs:
            raise InputError(f"two points of the grid are both named {name}")
        # The point is applied twice: its names decide which sections exist, and it ranks highest.
        runs[name] = with_overrides(with_overrides(base, fixed | point), point)
    return runs


def convert_to_dict(config: Any) -> TrackedDict:
    """Returns a deep copy of `config` as nested dictionaries."""
    if not is_group(config):
        raise InputError(f"a config is a ConfigDict or a dictionary, not {type(config).__name__}")
    return copy_tracked(config)


def parse_value(text: str) -> Any:
    """Parses a Python literal, JSON, `true` or `false`, and returns any other `text` unchanged.

    A literal other than a string or None is returned as a `ParsedText`, for `with_overrides`.
    """
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError, TypeError:
        if not text.startswith(("{", "[")):
            return text
        try:
            value = json.loads(text)  # It may contain true, false or null.
        except ValueError:
            return text
    return value if value is None or isinstance(value, str) else ParsedText(value, text)


def split_parsed(value: Any) -> tuple[Any, str | None]:
    """Returns the value, and the text that it was parsed from or None."""
    return (value.value, value.text) if isinstance(value, ParsedText) else (value, None)


def with_overrides(
    config: Any, overrides: Mapping[str, Any], kind: Literal["override", "preset"] = "override"
) -> dict[str, Any]:
    """Returns a copy of `config` with `overrides` set by dotted key, such as `reward.name`.

    They take precedence over all its values. With `kind="preset"`, an unread one is no error.
    """
    values = convert_to_dict(config)
    priority = provenance.rank_assignments(values)
    # Names first, since they decide which sections are read. Then groups, before keys inside them.
    for key in sorted(overrides, key=lambda key: (not key.endswith(".name"), key.count("."))):
        *parents, leaf_key = key.split(".")
        group = values
        for grandparent, parent in itertools.pairwise(["", *parents]):
            is_section = parent in registry.OPTIONS.get(grandparent, ())
            if is_section and group.get("name", parent) != parent and kind == "override":
                raise InputError(
                    f"{key} would have no effect, since the choice is {group['name']!r}"
                )
            group = group.ensure_group(parent)
            if not isinstance(group, dict):
                raise InputError(f"unknown setting {key!r}; {parent} has no settings inside it")
        value, text = split_parsed(overrides[key])
        record = Provenance(priority, kind)
        group.set_value(
            leaf_key, provenance.copy_assigned(value, record), record._replace(text=text)
        )
    for key, options in registry.OPTIONS.items():
        if isinstance(values.get(key), TrackedDict):
            remove_shadowing_values(values[key], options)
    return values


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of `values` by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, Mapping)
        flat |= flatten_config(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat
