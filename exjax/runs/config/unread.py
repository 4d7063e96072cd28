"""Finds the settings in a config that have no effect on its experiment."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from exjax.agents.base import GoalReacher
from exjax.agents.explorer import Explorer
from exjax.agents.metra import METRA
from exjax.agents.offline_policy import OfflinePolicy
from exjax.errors import InputError
from exjax.runs.config import validation
from exjax.runs.config.disabled import find_disabled_settings
from exjax.runs.config.loading import convert_to_dict, flatten_config
from exjax.runs.config.precedence import SHARED
from exjax.runs.config.provenance import LITERAL, PRESET, iterate_leaves
from exjax.utils.validation import normalize_value

if TYPE_CHECKING:
    from exjax.runs.config.experiment import Experiment

SCRATCH = "scratch."
#: The switches that are fixed for the kind of run that a config file describes.
STRUCTURAL_SWITCHES = ("method", "env")


class Cause(NamedTuple):
    """Why a setting has no effect."""

    reason: str
    switch: str | None = None  # The key of the setting that disables it.
    #: Whether the value applies only if an option reads it, as in a config file's sections.
    conditional: bool = False


def check_settings_are_read(config: Any, experiment: Experiment) -> None:
    """Raises `InputError` if the user set a value in `config` that `experiment` does not read.

    Values of a built-in config or a stored run are accepted, and so is a value that a later
    override disables, so that switching one setting of a tuned config needs no other change.
    """
    values = convert_to_dict(config)
    records = {".".join(path): group.provenance[path[-1]] for path, group in iterate_leaves(values)}
    for key, cause in find_unread_settings(values, experiment).items():
        record = records[key]
        # `shared` is for whichever options read it, so one override can serve a whole sweep.
        is_optional = record.kind != "override" or SHARED in key.split(".")
        if record.kind == "preset" or (cause.conditional and is_optional):
            continue
        if record.priority < records.get(cause.switch or "", PRESET).priority:
            continue
        if record == LITERAL and not _is_literal_error(key, cause, values, experiment):
            continue
        raise InputError(f"{key} would have no effect, since {cause.reason}")


def check_reward_function_is_read(experiment: Experiment) -> None:
    """Raises `InputError` if the method is built in and ignores `reward_function`."""
    agent, env, method = experiment.agent, experiment.env, experiment.config["method"]
    is_user_code = ":" in method + flatten_config(experiment.config).get("reward.name", "")
    if is_user_code:
        return
    if isinstance(agent, Explorer | METRA | GoalReacher):
        reason = f"the method {method} learns without rewards; set it in finetune, offline or eval"
    elif isinstance(agent, OfflinePolicy) and not (agent.learner.uses_reward or env.has_reward):
        reason = "agent.name is 'bc', and there is no env to evaluate in"
    else:
        return
    raise InputError(f"reward_function would have no effect, since {reason}")


def find_unread_settings(values: Mapping[str, Any], experiment: Experiment) -> dict[str, Cause]:
    """Returns the dotted keys of `values` that have no effect on `experiment`, with causes."""
    resolved = flatten_config(experiment.config)
    disabled = list(find_disabled_settings(experiment.agent, experiment.env.spec))

    def find_causes(key: str, value: Any) -> Iterator[Cause]:
        if key.startswith(SCRATCH) and resolved.get("pretrained"):
            yield Cause("pretrained is set", "pretrained")
        group, *subkeys = key.removeprefix(SCRATCH).split(".")
        section = None
        if len(subkeys) > 1 and subkeys[0] in _get_section_names(type(experiment.agent), group):
            section = subkeys.pop(0)
        setting, name = ".".join([group, *subkeys]), resolved.get(f"{group}.name")
        if section and (section not in (name, SHARED) or setting not in resolved):
            reason = f"{group}.name is {name!r}, which does not read it"
            yield Cause(reason, f"{group}.name", conditional=True)
        if setting != key and setting in resolved and normalize_value(value) != resolved[setting]:
            # The selected option's section is expected to override `shared`.
            section_key = key.replace(f".{SHARED}.", f".{name}.")
            in_section = section_key != key and section_key in given_values
            reason = f"{setting} is also set, to {resolved[setting]!r}; set only one of them"
            yield Cause(reason, section_key if in_section else setting, conditional=in_section)
        for prefix, switch, reason in disabled:
            if setting == prefix or setting.startswith(f"{prefix}."):
                yield Cause(reason, switch, conditional=section == SHARED)

    given_values = flatten_config(values)
    causes = {key: next(find_causes(key, value), None) for key, value in given_values.items()}
    return {key: cause for key, cause in causes.items() if cause}


def _get_section_names(method: type, key: str) -> list[str]:
    choice = key in validation.get_config_keys(method) and validation.get_choice(method, key)
    return [*choice.known, SHARED] if choice else []


def _is_literal_error(
    key: str, cause: Cause, values: Mapping[str, Any], experiment: Experiment
) -> bool:
    """A dictionary may be a copy of a tuned or a resolved config, which lists unread settings."""
    is_resolved = flatten_config(experiment.config).keys() <= flatten_config(values).keys()
    return cause.switch in STRUCTURAL_SWITCHES and not is_resolved and not key.startswith(SCRATCH)
