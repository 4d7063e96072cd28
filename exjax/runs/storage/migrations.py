"""Converts configs, array names and metrics of earlier formats to the current format."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from exjax.runs.storage import renamed_keys
from exjax.runs.storage.renamed_keys import RenamedKey

FORMAT_VERSION = 2

#: Format 1 logged `coverage` in these environments, which have no bounded reachable area.
UNBOUNDED_ENVIRONMENTS = (
    "gym:ant",
    "gym:halfcheetah",
    "dmc:humanoid_run",
    "dmc:quadruped_escape",
    "quadruped",  # Only after `pixels:`.
)
#: Format 1 simulated these with the sum of two geoms' contact margins.
SUMMED_MARGIN_ENVIRONMENTS = re.compile(
    r"(pixels:)?(gym:ant|antmaze:.+|d4rl:(hopper|antmaze-.+|kitchen-.+))|pixels:kitchen"
)
#: Format 1 has this one update count for all metrics.
UPDATE_COUNT_ARRAY = "metric_accumulator.updates"


def migrate_config(config: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns the settings of a `config.json` of format `version`, under the current keys."""
    if version >= 2:
        return dict(config)
    migrated = rename_settings(config, functools.partial(_is_builtin_setting, config))
    if SUMMED_MARGIN_ENVIRONMENTS.fullmatch(str(migrated.get("env"))):
        migrated["sum_contact_margins"] = True
    return migrated


def rename_settings(
    group: Mapping[str, Any],
    should_rename: Callable[[RenamedKey, list[str]], bool],
    path: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns `group` with each old key renamed if `should_rename(entry, its group's path)`."""
    renamed = {}
    for key, value in group.items():
        entry = _find_entry(renamed_keys.SETTINGS, path, key)
        if isinstance(value, Mapping):
            value = rename_settings(value, should_rename, [*path, key])
        elif entry and should_rename(entry, list(path)):
            key, value = entry.new, entry.values.get(str(value), value)
        renamed[key] = value
    return renamed


def _is_builtin_setting(config: Mapping[str, Any], entry: RenamedKey, path: list[str]) -> bool:
    """False for a user's class, which may have its own setting with the old key."""
    method = config.get("method", "")
    owner = config[path[0]].get("name", method) if path else method
    return entry.method in (None, method) and (":" not in str(owner) or path == ["inputs"])


def match_array_names(stored_names: Iterable[str], expected: Collection[str]) -> dict[str, str]:
    """Returns a checkpoint's `stored_names` by their current names.

    The `expected` names are migrated too before they are compared, so a user's own state field
    matches its stored array even if a built-in field of that name was renamed.
    """
    by_migrated_name = {migrate_array_name(name): name for name in expected}
    matches = {}
    for name in stored_names:
        migrated = migrate_array_name(name)
        matches[name if name in expected else by_migrated_name.get(migrated, migrated)] = name
    return matches


@functools.cache
def migrate_array_name(name: str) -> str:
    """Applies `renamed_keys.ARRAYS` to each component of `name`. It is idempotent."""
    path: list[str] = []
    for key in name.split("."):
        entry = _find_entry(renamed_keys.ARRAYS, path, key)
        path.append(entry.new if entry else key)
    return ".".join(path)


def _find_entry(table: list[RenamedKey], path: Sequence[str], key: str) -> RenamedKey | None:
    candidates = (entry for entry in table if entry.old == key)
    return next((entry for entry in candidates if re.fullmatch(entry.parent, ".".join(path))), None)


def create_added_arrays(names: Collection[str], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns values for the missing arrays in `names` that earlier runs did not store."""
    policy_metrics = (name for name in names if "policy_metrics" in name.split("."))
    added: dict[str, Any] = dict.fromkeys(policy_metrics, np.float32(0))
    if UPDATE_COUNT_ARRAY in stored:
        counts = (name for name in names if name.startswith("metric_accumulator.counts."))
        added |= dict.fromkeys(counts, stored[UPDATE_COUNT_ARRAY])
    prefix = "rollout_states.env_state"  # Of a Gymnasium goal environment.
    if f"{prefix}.success" in names and f"{prefix}.digest" in stored:
        added[f"{prefix}.success"] = np.zeros(len(stored[f"{prefix}.digest"]), np.float32)
    return added


def migrate_metrics[T](metrics: Mapping[str, T], env_name: str, version: int) -> dict[str, T]:
    """Returns a row of `metrics.csv`, or a summary's `metrics`, under the current names.

    It is idempotent, because a process may die after rewriting one file and before the next.
    """
    migrated = dict(metrics)
    if version >= 2:
        return migrated
    for name in metrics:
        if (suffix := name.removeprefix("normalized_score_d4rl")) != name:
            if (first_hit := metrics.get(f"normalized_score{suffix}")) is not None:
                migrated[f"normalized_score_first_hit{suffix}"] = first_hit
            migrated[f"normalized_score{suffix}"] = migrated.pop(name)
    if env_name.removeprefix("pixels:") in UNBOUNDED_ENVIRONMENTS:
        migrated.pop("coverage", None)
    return migrated
