"""Lets a run resume with the command that began it, although exjax has gained settings since.

The run trained with each added setting's default, whatever a built-in config now sets it to, and
with its stored value of each setting that was retuned together with an added one.
"""

from collections.abc import Collection, Mapping
from typing import Any

from exjax.runs.config.gymnasium_migration import migrate_observation_keys
from exjax.runs.config.loading import ADAPTED_KEYS, convert_to_dict, flatten_config
from exjax.runs.config.precedence import SHARED, remove_empty_groups
from exjax.runs.config.provenance import LITERAL, iterate_leaves
from exjax.runs.storage import migrations
from exjax.runs.storage.run_directory import RunDirectory
from exjax.utils import registry

#: By added setting: those whose values in the built-in configs changed with it.
RETUNED_KEYS = {
    "agent.critic_optimizer": (
        *("batch_size", "n_step", "discount", "recency"),
        *("agent.learning_rate", "agent.target_rate", "agent.noise", "agent.annealing.updates"),
    ),
}


def find_added_keys(directory: RunDirectory, config: Mapping[str, Any]) -> set[str]:
    """Returns the dotted keys of the resolved `config` that the stored run began without."""
    if not (directory.has_run() and directory.has_results()):
        return set()
    stored_config = directory.read_config()
    # A user's class may have stored an inherited setting under its old key.
    renamed_config = migrations.rename_settings(stored_config, lambda entry, path: True)
    stored_keys = {*flatten_config(stored_config), *flatten_config(renamed_config)}
    return {*flatten_config(config).keys() - stored_keys, *directory.read_manifest().added_keys}


def restore_defaults(
    config: Mapping[str, Any], stored_config: dict[str, Any], added_keys: Collection[str]
) -> dict[str, Any]:
    """Returns `config` with the defaults that the stored run had. The user's values are kept."""
    values = convert_to_dict(config)
    stored_values = flatten_config(stored_config)
    retuned_keys = {key for added_key in added_keys for key in RETUNED_KEYS.get(added_key, ())}
    for path, parent in list(iterate_leaves(values)):
        name, key = path[-1], _get_setting_key(path)
        if (provenance := parent.provenance[name]).kind != "preset":
            continue
        if key in added_keys:
            del parent[name]
        elif key in retuned_keys and key in stored_values:
            parent.set_value(name, stored_values[key], provenance)
    remove_empty_groups(values)

    for key in ADAPTED_KEYS:
        if key in values and values[key] == stored_config.get(key):
            values.set_value(key, values[key], LITERAL)
    stored_env = str(stored_config.get("env"))
    has_only_sizes = stored_env.startswith("none:") and "action_codec" not in stored_config
    if values.get("env") is None and has_only_sizes:  # The dataset must not supply more.
        values.set_value("env", stored_env, LITERAL)
    has_default_keys = "observation_keys" in added_keys and values.get("observation_keys") is None
    if has_default_keys and values.get("env") == stored_env:  # Then the user names its code.
        keys = migrate_observation_keys(stored_config).get("observation_keys")
        values.set_value("observation_keys", keys, LITERAL)
    return values


def _get_setting_key(path: tuple[str, ...]) -> str:
    """Returns the key that `path` resolves to, without `scratch` and without a section's name."""
    group, *subkeys = path[1:] if path[0] == "scratch" and len(path) > 1 else path
    is_section = len(subkeys) > 1 and subkeys[0] in (*registry.OPTIONS.get(group, ()), SHARED)
    return ".".join([group, *subkeys[is_section:]])
