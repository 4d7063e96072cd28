"""The settings that fine-tuning inherits from its pre-trained run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exjax.errors import InputError
from exjax.runs.config.environment import INHERITED_ENV_KEYS, get_state_settings, resolve_model_path
from exjax.runs.config.loading import flatten_config, with_overrides
from exjax.settings import Count, Settings
from exjax.utils import imports, registry


class PretrainedConfig(Settings):
    pretrained: str | None = None  # The pre-trained run's directory. None: train from scratch.
    pretrained_step: Count | None = None  # The step of the snapshot to load. None: the last step.

    def check_consistency(self) -> None:
        if self.pretrained is None and self.pretrained_step is not None:
            raise InputError("pretrained_step has no effect without pretrained")

    @property
    def path(self) -> Path | None:
        return None if self.pretrained is None else Path(self.pretrained).expanduser().resolve()


def merge_inherited_settings(
    values: Mapping[str, Any],
    pretrained_config: PretrainedConfig,
    source_config: Mapping[str, Any],
    keys: tuple[str, ...],
) -> dict[str, Any]:
    """Returns `values` with the settings of `source_config` under `keys`.

    Those settings determine the network shapes, so a different value in `values` is an error.
    """
    own_values = flatten_config(values)
    for choice in registry.OPTIONS:  # A section for the chosen option sets the plain keys too.
        name = own_values.get(f"{choice}.name") or source_config.get(choice, {}).get("name")
        own_values |= flatten_config(values.get(choice, {}).get(name, {}), f"{choice}.")
    inherited_values = {
        key: value
        for key, value in flatten_config(source_config).items()
        if any(key == name or key.startswith(f"{name}.") for name in keys)
    }
    for key in sorted(
        own_values.keys() & inherited_values.keys(),
        key=lambda key: (not key.endswith(".name"), key),
    ):
        if inherited_values[key] not in (
            own_values[key],
            imports.make_absolute(str(own_values[key])),
        ):
            raise InputError(
                f"{key} is {own_values[key]!r} here, but {pretrained_config.path} was "
                f"pre-trained with {inherited_values[key]!r}; leave it unset"
            )
    step = pretrained_config.pretrained_step or source_config["steps"]
    return with_overrides(
        _inherit_env_settings(values, source_config),
        inherited_values | {"pretrained": str(pretrained_config.path), "pretrained_step": step},
    )


def _inherit_env_settings(
    values: Mapping[str, Any], source_config: Mapping[str, Any]
) -> Mapping[str, Any]:
    """In the pre-trained run's `env`, its settings are the defaults.

    `env_kwargs` is merged by argument name, and an empty one discards the inherited arguments.
    """
    if imports.make_absolute(resolve_model_path(str(values.get("env")))) != source_config["env"]:
        settings = get_state_settings(source_config, values.get("env"))
        return (
            values
            if settings.keys() <= values.keys()
            else with_overrides(values, settings, "preset")
        )
    inherited = {key: source_config[key] for key in INHERITED_ENV_KEYS if key not in values}
    if (env_kwargs := values.get("env_kwargs")) and isinstance(env_kwargs, Mapping):
        inherited["env_kwargs"] = {**source_config["env_kwargs"], **env_kwargs}
    if values.get("bin_size") is not None:
        inherited.pop("coverage", None)
    return with_overrides(values, inherited, kind="preset")
