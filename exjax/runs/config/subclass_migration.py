"""Migrates the renamed settings that a user's class inherits from a built-in class.

Storage executes no user code, so it cannot tell them from the class's own settings.
"""

from collections.abc import Mapping
from typing import Any

from exjax.errors import InputError
from exjax.runs.config.validation import get_choice, get_config_keys
from exjax.runs.storage import migrations
from exjax.runs.storage.renamed_keys import RenamedKey
from exjax.settings import get_field_types, is_settings, unwrap_annotation
from exjax.utils import imports, registry


def migrate_subclass_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Renames each setting whose class has the new key and not the old one.

    This imports the code that the stored `config` names, so the caller must have checked it.
    """

    def is_inherited(entry: RenamedKey, path: list[str]) -> bool:
        try:
            cls = _resolve_settings_class(config, path)
        except InputError, KeyError:  # An override may replace it; otherwise validation reports it.
            return False
        keys = get_config_keys(cls) if is_settings(cls) else {}
        return entry.new in keys and entry.old not in keys

    return migrations.rename_settings(config, is_inherited)


def _resolve_settings_class(config: Mapping[str, Any], path: list[str]) -> Any:
    """Returns the class that reads the group at `path` in `config`."""
    cls = imports.resolve_name("method", str(config.get("method", "explore")), registry.METHODS)
    for key in path:
        if not is_settings(cls):
            return None
        config = config[key]
        if choice := get_choice(cls, key):
            cls = imports.resolve_name(key, str(config["name"]), choice.known)
        else:
            cls, _ = unwrap_annotation(get_field_types(cls)[get_config_keys(cls)[key]])
    return cls
