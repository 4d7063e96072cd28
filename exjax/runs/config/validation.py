"""Converts plain values to typed settings, and reports the key of each invalid value."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from exjax.errors import InputError, make_unknown_name_error
from exjax.runs.config.loading import split_parsed
from exjax.runs.config.precedence import SHARED, remove_shadowing_values
from exjax.runs.config.provenance import TrackedDict, copy_tracked, get_provenance
from exjax.settings import RegistryField, get_field_types, is_settings, unwrap_annotation
from exjax.utils import imports
from exjax.utils.validation import validate_value


def get_config_keys(cls: type) -> dict[str, str]:
    """Returns the field name for each config key that `cls` reads."""
    keys = {}
    for name, hint in get_field_types(cls).items():
        choice = _get_registry_field(hint)
        keys[choice.key if choice and choice.key else name] = name
    return keys


def build_settings(cls: type, values: Any, prefix: str = "") -> tuple[Any, dict[str, Any]]:
    """Returns an instance of `cls`, and its resolved values including the defaults."""
    _check_group(values, prefix)
    keys, hints = get_config_keys(cls), get_field_types(cls)
    _check_keys(values, keys, prefix)
    defaults = {field.name: _get_default(field) for field in dataclasses.fields(cls)}

    fields, resolved = {}, {}
    for key, name in keys.items():
        hint, default, path = hints[name], defaults[name], prefix + key
        base, _ = unwrap_annotation(hint)
        if choice := _get_registry_field(hint):
            fields[name], resolved[key] = _build_choice(base, choice, values.get(key, {}), path)
        elif is_settings(base):
            _check_group(given_values := values.get(key, {}), path)
            inherited = dataclasses.asdict(default) if isinstance(default, base) else {}
            fields[name], resolved[key] = build_settings(
                base, merge_configs(inherited, given_values), path + "."
            )
        elif key in values or default is not dataclasses.MISSING:
            value, text = values.get(key, default), get_provenance(values, key).text
            fields[name] = resolved[key] = validate_setting(hint, value, path, text)
        else:
            raise InputError(f"the config must set {path}")

    try:
        settings = cls(**fields)
    except InputError as error:
        has_prefix = str(error).startswith(prefix)
        raise InputError(str(error) if has_prefix else f"{prefix[:-1]}: {error}") from error
    return settings, resolved


def build_part(cls: type, values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Like `build_settings`, but ignores the keys of `values` that `cls` does not read."""
    return build_settings(cls, _select_keys(values, get_config_keys(cls)))


def find_class(kind: str, name: Any, known: Mapping[str, str], base: type) -> tuple[type, str]:
    """Returns the subclass of `base` that `name` refers to, and the name to store."""
    name = imports.make_absolute(validate_setting(str, name, kind))
    cls = imports.resolve_name(kind, name, known)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{name} is not a subclass of {base.__module__}.{base.__name__}")
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise InputError(f"{name} does not define {', '.join(missing)}")
    return cls, name


def merge_configs(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = copy_tracked(base)
    for key, value in copy_tracked(overrides).items():
        are_groups = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        value = merge_configs(base[key], value) if are_groups else value
        result.set_value(key, value, get_provenance(overrides, key))
    return result


def get_choice(cls: type, key: str) -> RegistryField | None:
    """Returns the registry of the setting `key`, or None if it is not selected by name."""
    return _get_registry_field(get_field_types(cls)[get_config_keys(cls)[key]])


def _build_choice(
    base: type, choice: RegistryField, group: Any, path: str
) -> tuple[Any, dict[str, Any]]:
    """Builds the selected option. `group` has `name`, settings, and one section per option.

    A section applies to its option only, and `shared` to every option that has those settings.
    """
    _check_group(group, path)
    if "name" not in group:
        raise InputError(f"the config must set {path}.name")
    cls, name = find_class(f"{path}.name", group["name"], choice.known, base)
    section_names = [*choice.known, SHARED]
    for key in (key for key in section_names if key in group):
        _check_group(group[key], f"{path}.{key}")
        if key not in (name, SHARED):
            _check_section(
                imports.resolve_name(path, key, choice.known), group[key], f"{path}.{key}"
            )
    _check_shared(group.get(SHARED, {}), cls, choice, f"{path}.{SHARED}")

    group = copy_tracked(group)
    remove_shadowing_values(group, choice.known)
    shared = _select_keys(group.get(SHARED, {}), get_config_keys(cls))
    plain_values = _select_keys(group, group.keys() - {"name", *section_names})
    settings, resolved = build_settings(
        cls, merge_configs(merge_configs(shared, group.get(name, {})), plain_values), path + "."
    )
    return settings, {"name": name} | resolved


def _get_default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _check_section(cls: type, section: Any, path: str) -> None:
    """Checks the section of an option that is not selected, which may be incomplete."""
    _check_group(section, path)
    keys, hints = get_config_keys(cls), get_field_types(cls)
    _check_keys(section, keys, f"{path}.")
    for key, value in section.items():
        hint = hints[keys[key]]
        if is_settings(base := unwrap_annotation(hint)[0]):
            _check_section(base, value, f"{path}.{key}")
        else:
            validate_setting(hint, value, f"{path}.{key}", get_provenance(section, key).text)


def _check_shared(
    shared: Mapping[str, Any], selected_class: type, choice: RegistryField, path: str
) -> None:
    """Checks that each key that `selected_class` lacks is valid for another option."""
    unread, known = (
        shared.keys() - get_config_keys(selected_class),
        set(get_config_keys(selected_class)),
    )
    for name in choice.known:
        if not unread:
            return
        cls = imports.resolve_name(path, name, choice.known)
        _check_section(cls, _select_keys(shared, unread & get_config_keys(cls).keys()), path)
        known |= get_config_keys(cls).keys()
        unread -= known
    _check_keys(shared, known, f"{path}.")


def _check_keys(values: Mapping[str, Any], known: Iterable[str], prefix: str) -> None:
    for key in sorted(values.keys() - known):
        raise make_unknown_name_error("setting", prefix + key, (prefix + name for name in known))


def _select_keys(values: Mapping[str, Any], keys: Iterable[str]) -> TrackedDict:
    selected = {key: values[key] for key in keys if key in values}
    return TrackedDict(selected, {key: get_provenance(values, key) for key in selected})


def _check_group(group: Any, path: str) -> None:
    if not isinstance(group, Mapping):
        raise InputError(f"{path.rstrip('.')}={group!r}: this is a group of settings, not a value")


def _get_registry_field(hint: Any) -> RegistryField | None:
    return next(
        (
            annotation
            for annotation in unwrap_annotation(hint)[1]
            if isinstance(annotation, RegistryField)
        ),
        None,
    )


def validate_setting(hint: Any, value: Any, path: str, text: str | None = None) -> Any:
    value, parsed_text = split_parsed(value)
    return validate_value(hint, value, path, text or parsed_text)
