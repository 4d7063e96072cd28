"""Validates a config, and builds its environment, agent and loop."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
from annotated_types import MinLen

from exjax.agents.base import Agent, Heir, OfflineAgent
from exjax.agents.explorer import Explorer
from exjax.envs.base import Env
from exjax.envs.maze import parser
from exjax.envs.maze.maze2d import Maze2d
from exjax.envs.spec_only import SpecOnlyEnv
from exjax.errors import InputError, make_unknown_name_error
from exjax.runs.config import stored_spaces, user_code, validation
from exjax.runs.config.added_settings import find_added_keys, restore_defaults
from exjax.runs.config.dataset import DatasetConfig
from exjax.runs.config.dataset_environment import resolve_dataset_and_env
from exjax.runs.config.environment import EnvConfig, build_env
from exjax.runs.config.goal_defaults import find_goal_defaults
from exjax.runs.config.gymnasium_migration import migrate_observation_keys
from exjax.runs.config.inheritance import PretrainedConfig, merge_inherited_settings
from exjax.runs.config.loading import convert_to_dict, get_config_values, with_overrides
from exjax.runs.config.pretraining_replay import resolve_pretraining_replay
from exjax.runs.config.subclass_migration import migrate_subclass_settings
from exjax.runs.config.unread import check_reward_function_is_read, check_settings_are_read
from exjax.runs.storage.json_files import read_json
from exjax.runs.storage.run_directory import RunDirectory, is_run
from exjax.settings import Count, NonNegative, NonNegativeInt, Settings
from exjax.training.loop import Loop, LoopState
from exjax.training.offline import OfflineLoop
from exjax.training.online import OnlineLoop, OnlineLoopConfig
from exjax.utils import imports, registry
from exjax.utils.prng import make_key


class RunConfig(Settings):
    """Run length, seeds and logging. Online, these change no seed's training beyond rounding."""

    #: The random seeds, each of which trains independently.
    seeds: Annotated[tuple[NonNegativeInt, ...], MinLen(1)] = (0,)
    steps: Count  # Per seed: environment steps online, and updates offline.
    log_every: Count = 1000  # Steps between rows of metrics.csv.
    eval_every: NonNegativeInt = 0  # Steps between evaluations. 0: only at the last step.
    eval_episodes: Count = 10  # Episodes per evaluation.
    snapshots: tuple[Count, ...] = ()  # Steps whose parameters are saved for fine-tuning.
    save_seconds: NonNegative = 10.0  # Minimum seconds between checkpoints. 0: after every chunk.
    group_size: Count | None = None  # Seeds in one vmap. None: 1 on a CPU, else all that fit.
    #: JAX's matrix multiplication precision on an accelerator. Only `highest` is full float32.
    precision: Literal["highest", "high", "default"] = "highest"
    label: str | None = None  # The run's row in reports. None: the name of its method.
    wandb_project: str | None = None  # Also logs to this Weights & Biases project.

    @property
    def snapshot_steps(self) -> list[int]:
        """The entries of `snapshots` that do not exceed `steps`."""
        return [step for step in self.snapshots if step <= self.steps]

    def check_consistency(self) -> None:
        if self.wandb_project:
            imports.require_package("wandb", extra="wandb")
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"seeds={self.seeds}: a seed is repeated")


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    config: dict[str, Any]  # Every setting, defaults included.
    run_config: RunConfig
    loop: Loop
    agent: Agent

    @property
    def env(self) -> Env:
        return self.loop.env

    @functools.cached_property
    def shapes(self) -> LoopState:
        """One seed's loop state, with a `ShapeDtypeStruct` for each array."""
        data = self.loop.make_example_data(self.agent)
        return jax.eval_shape(
            lambda agent, data: self.loop.init(agent, make_key(0), data), self.agent, data
        )


def build_experiment(config: Any, planned: Mapping[Path, Experiment] | None = None) -> Experiment:
    """Returns the experiment of `config`, or raises `InputError`. It compiles nothing.

    `planned` maps run directories that do not exist yet to their experiments.
    """
    values = get_config_values(config)
    if values.get("env_source") is None:
        values.pop("env_source", None)
    if not str(values.get("env")).startswith("none:"):  # Any other environment has its own spaces.
        for key in stored_spaces.SPACE_KEYS:
            values.pop(key, None)
    with contextlib.suppress(OSError):  # A read-only home directory must not prevent training.
        user_code.add_to_allowlist(values)
    experiment = _resolve_experiment(convert_to_dict(values), planned)
    source_run = _find_source_run(experiment.config, planned or {})
    if defaults := find_goal_defaults(experiment, values, source_run):
        values = with_overrides(values, defaults, kind="preset")
        experiment = _resolve_experiment(convert_to_dict(values), planned)
    check_settings_are_read(values, experiment)
    if values.get("reward_function"):  # Not one that the run in `dataset` supplied.
        check_reward_function_is_read(experiment)
    return experiment


def _find_source_run(config: Mapping[str, Any], planned: Mapping[Path, Experiment]) -> str | None:
    """Returns the path in `pretrained` or `dataset`, if it is a run that may have omitted goals."""
    path = config.get("pretrained") or config.get("dataset")
    if path and (source := planned.get(Path(path))):
        return path if source.env.goal_task else None
    return path if path and is_run(path) else None


def _resolve_experiment(
    values: dict[str, Any], planned: Mapping[Path, Experiment] | None
) -> Experiment:
    method, _ = resolve_method(values)
    if issubclass(method, OfflineAgent):
        planned_configs = {path: source.config for path, source in (planned or {}).items()}
        return _create_experiment(values | resolve_dataset_and_env(values, planned_configs))
    if not issubclass(method, Heir):
        return _create_experiment(values)

    pretrained_config, _ = validation.build_part(PretrainedConfig, values)
    scratch = convert_to_dict(values.pop("scratch", {}))
    if (path := pretrained_config.path) is None:
        if not scratch and "reward" not in values:
            raise InputError("set pretrained to the directory of a pre-trained run")
        experiment = _create_experiment(validation.merge_configs(scratch, values))
        return resolve_pretraining_replay(experiment, None, values)
    source = (planned or {}).get(path) or load_experiment(RunDirectory(path))
    if not isinstance(source.agent, Explorer):
        raise InputError(f"pretrained: {path} is not a run of an exploring agent")
    experiment = _create_experiment(
        merge_inherited_settings(values, pretrained_config, source.config, method.inherited_keys)
    )
    source.env.spec.check_matches(
        experiment.env.spec,
        f"{path}, pre-trained in {source.config['env']}, does not fit {values['env']}",
    )
    return resolve_pretraining_replay(experiment, source, values)


def build_experiment_for_directory(
    directory: RunDirectory, config: Any, planned: Mapping[Path, Experiment] | None = None
) -> Experiment:
    """Keeps the defaults that a stored run began with, which depend on version and machine."""
    values = get_config_values(config)
    experiment = build_experiment(values, planned)
    stored = directory.read_config() if directory.has_run() else {}
    if values.get("env_source") != stored.get("env_source"):
        _check_maze_file(values)
    if added_keys := find_added_keys(directory, experiment.config):
        # For a run of another method this may remove a required setting. A resume then reports
        # the difference.
        with contextlib.suppress(InputError):
            restored_values = restore_defaults(values, stored, added_keys)
            experiment, values = build_experiment(restored_values, planned), restored_values
    # Compare only the last components, since a user's file may have moved.
    env_names = {config.get("env", "").rpartition(":")[2] for config in (stored, experiment.config)}
    stored_physics = {
        key: stored[key]
        for key in ("physics", "sum_contact_margins")
        if values.get(key) is None and stored.get(key) not in (None, experiment.config[key])
    }
    if stored_physics and experiment.env.physics and len(env_names) == 1:
        return build_experiment(values | stored_physics, planned)
    return experiment


def load_experiment(
    directory: RunDirectory, overrides: Mapping[str, Any] | None = None
) -> Experiment:
    """Returns a stored run's experiment. It reads no other directory."""
    config = directory.read_config()
    # The caller names the code in `overrides`, and the code that they replace is not executed.
    user_code.check_code_allowed(config | dict.fromkeys(overrides or {}), directory.path)
    config = migrate_observation_keys(migrate_subclass_settings(config))
    return _create_experiment(with_overrides(config, overrides or {}))


def build_stored_experiment(config: dict[str, Any]) -> Experiment:
    """Returns the experiment of a stored `config`, whose code the caller has checked."""
    return _create_experiment(migrate_observation_keys(migrate_subclass_settings(config)))


def allow_code(workdir: str | Path) -> list[str]:
    """Lets exjax execute the current content of the files and modules that a run's config names.

    `workdir` is a run directory or a JSON config. Returns the files and modules, and runs none.
    """
    path = Path(workdir).expanduser()
    return user_code.add_to_allowlist(
        read_json(path) if path.is_file() else RunDirectory(path).read_config()
    )


def _check_maze_file(values: Mapping[str, Any]) -> None:
    """Raises if the maze text stored in `values` differs from the maze file's content."""
    env_source = values.get("env_source")
    if not env_source or env_source["env"] != values.get("env"):
        return
    path = Path(env_source["env"].removeprefix("maze:")).expanduser()
    if path.is_file() and parser.read_maze_file(path) != env_source["text"]:
        raise InputError(
            f"{path} has changed since this config stored its text; to use the file, pass "
            "--config.env_source=None"
        )


def _create_experiment(values: dict[str, Any]) -> Experiment:
    for key in ("seeds", "snapshots"):
        if type(values.get(key)) in (int, float):
            values[key] = (values[key],)
    method, method_name = resolve_method(values)
    loop_config_class = DatasetConfig if issubclass(method, OfflineAgent) else OnlineLoopConfig
    settings_classes = [
        EnvConfig,
        RunConfig,
        loop_config_class,
        method,
        *([PretrainedConfig] if issubclass(method, Heir) else []),
    ]
    known_keys = {"method", "env_source", *stored_spaces.SPACE_KEYS}.union(
        *map(validation.get_config_keys, settings_classes)
    )
    for key in sorted(values.keys() - known_keys):
        raise make_unknown_name_error("setting", key, known_keys)
    (env_config, run_config, loop_config, agent, *_), resolved = zip(
        *(validation.build_part(cls, values) for cls in settings_classes), strict=True
    )
    loop = (
        _create_offline_loop(values, loop_config)
        if loop_config_class is DatasetConfig
        else _create_online_loop(values, loop_config, run_config)
    )
    env = loop.env
    stored_spaces.check_spaces_match(values, env)
    agent.check_spec(env.spec)
    if issubclass(method, Heir) and not env.has_reward:
        raise InputError(f"{env_config.env} has no reward to fine-tune on; set reward_function")
    resolved_config = {"method": method_name} | {k: v for part in resolved for k, v in part.items()}
    resolved_config |= {"env": imports.make_absolute(env_config.env), "physics": env.physics}
    resolved_config["reward_function"] = env.reward_function and env.reward_function.name
    if env.source is not None:
        resolved_config["env_source"] = {"env": env_config.env, "text": env.source}
    resolved_config |= stored_spaces.describe_spaces(env)
    return Experiment(resolved_config, run_config, loop, agent)


def _create_online_loop(
    values: dict[str, Any], loop_config: OnlineLoopConfig, run_config: RunConfig
) -> Loop:
    for key, step in [
        ("steps", run_config.steps),
        *(("snapshots", s) for s in run_config.snapshot_steps),
    ]:
        if step % loop_config.num_envs:
            raise InputError(f"{key}={step} must be a multiple of num_envs={loop_config.num_envs}")
    return OnlineLoop(build_env(values | {"num_envs": loop_config.num_envs}), loop_config)


def _create_offline_loop(values: dict[str, Any], dataset_config: DatasetConfig) -> Loop:
    env = build_env(values)
    if dataset_config.dataset is None and not isinstance(env, Maze2d):
        raise InputError(f"set dataset; only maze2d's data can be generated, not {values['env']}'s")
    if isinstance(env, SpecOnlyEnv):
        env = env.with_codecs(*stored_spaces.read_codecs(values))
    return OfflineLoop(env)


def resolve_method(values: Mapping[str, Any]) -> tuple[Any, str]:
    name = values.get("method", "explore")
    user_code.check_code_allowed({"method": name}, "DIR")  # `values` may be a stored config.
    return validation.find_class("method", name, registry.METHODS, Agent)


def make_agent(config: Any) -> Agent:
    """Returns the agent of a config or a config name, to call its pure functions directly."""
    return build_experiment(config).agent
