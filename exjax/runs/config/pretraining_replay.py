"""Decides whether a fine-tuning run replays the steps of its pre-trained run."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from exjax.agents.finetuning.pretraining_replay import ReplayFineTuner
from exjax.errors import InputError
from exjax.runs.config import user_code, validation
from exjax.runs.config.environment import NEUTRAL_ENV_KEYS, EnvConfig
from exjax.runs.config.provenance import get_provenance
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.online import OnlineLoop

if TYPE_CHECKING:
    from exjax.runs.config.experiment import Experiment

REPLAY_KEYS = ("pretraining_replay", "pretraining_replay_size", "pretraining_replay_fraction")


def resolve_pretraining_replay(
    experiment: Experiment, source: Experiment | None, values: Mapping[str, Any]
) -> Experiment:
    """Returns `experiment` with the replay settings in effect, so that it loads without `source`.

    `values` is the config as given. If it has no `warmup`, a run that replays has none.
    """
    agent, loop, config = experiment.agent, experiment.loop, experiment.config
    if not (isinstance(agent, ReplayFineTuner) and isinstance(loop, OnlineLoop)):
        return experiment
    size = None
    if reason := _find_disabling_reason(experiment, source):
        for key in REPLAY_KEYS:
            if config[key] and get_provenance(values, key).kind in ("override", "assignment"):
                raise InputError(f"{key} would have no effect, since {reason}")
    elif source:
        size = min(config["pretrained_step"], source.config["capacity"])
        size = min(size, agent.pretraining_replay_size or size)
        if "warmup" not in values:
            loop = OnlineLoop(loop.env, dataclasses.replace(loop.loop_config, warmup=0))
    settings: dict[str, Any] = {"pretraining_replay": not reason, "pretraining_replay_size": size}
    return dataclasses.replace(
        experiment,
        config=config | settings | {"warmup": loop.loop_config.warmup},
        agent=dataclasses.replace(agent, **settings),
        loop=loop,
    )


def _find_disabling_reason(experiment: Experiment, source: Experiment | None) -> str | None:
    config = experiment.config
    if not config["pretraining_replay"]:
        return "pretraining_replay is false"
    if source is None:
        return "pretrained is not set"
    if not _has_same_env(experiment, source):
        return f"the pre-trained run's steps are from another task, {source.config['env']}"
    for key in validation.get_config_keys(EnvConfig):
        if key not in ("env", *NEUTRAL_ENV_KEYS) and config[key] != source.config[key]:
            return f"{key} is {source.config[key]!r} in the pre-trained run"
    if source.env.reward_function and not experiment.env.reward_function:
        return "the pre-trained run's rewards are from a reward_function"
    return None


def _has_same_env(experiment: Experiment, source: Experiment) -> bool:
    """Compares files by content. With a reward function, only the dynamics have to be equal."""
    env, source_env = experiment.env, source.env
    name, source_name = experiment.config["env"], source.config["env"]
    if env.source is not None:
        return env.source == source_env.source
    if env.reward_function and name.startswith("dmc:") and source_name.startswith("dmc:"):
        return type(env) is type(source_env) and env.spec.bodies == source_env.spec.bodies
    recorded_hashes = RunDirectory(experiment.config["pretrained"]).read_manifest().code_hashes
    return name == source_name and all(
        recorded_hashes.get("env", code.content_hash) == code.content_hash
        for code in user_code.find_code({"env": name})
    )
