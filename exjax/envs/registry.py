"""Builds an environment from its name."""

import copy
import dataclasses
import importlib.util
import inspect
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from exjax.envs.base import Env
from exjax.envs.coverage_settings import CoverageConfig, apply_coverage
from exjax.envs.maze import maze2d
from exjax.errors import InputError, make_unknown_name_error
from exjax.utils import imports, registry
from exjax.utils.prng import make_key

#: Name: (class, required package, extra).
PIXEL_TASKS = {
    "quadruped": ("exjax.envs.physics.quadruped:ColoredFloorQuadruped", "dm_control", "dmc"),
    "kitchen": ("exjax.envs.physics.kitchen:EndEffectorKitchen", "gymnasium_robotics", "kitchen"),
}


def make_env(
    name: str,
    num_envs: int = 1,
    source: str | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    coverage: Mapping[str, Any] | None = None,
    **options: Any,
) -> Env:
    """Builds `family:name`, as `exjax list` shows, or `path/file.py:Class`.

    An option that is None, such as `episode_length` or `physics`, keeps its default. `num_envs`
    selects the default physics back end, and `source` replaces the contents of a maze file.
    `env_kwargs` are arguments for `gymnasium.make` or for a user's class, and `coverage` has the
    `coverage.*` settings.
    """
    build, arguments = _resolve_builder(name)
    is_user_env = name.partition(":")[0] not in registry.ENVIRONMENTS
    accepted = inspect.signature(build).parameters
    options = {key: value for key, value in options.items() if value is not None}
    coverage_config = _create_coverage_config(coverage or {}, options)
    length = None if "episode_length" in accepted else options.pop("episode_length", None)
    # A run stores the back end that a user's class selected, whether or not it has the parameter.
    physics = options.pop("physics", None) if is_user_env and "physics" not in accepted else None
    if env_kwargs and ("env_kwargs" in accepted or not is_user_env):
        options["env_kwargs"], env_kwargs = copy.deepcopy(dict(env_kwargs)), None
    has_variadic_keywords = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    if not has_variadic_keywords:
        for key in sorted(options.keys() - accepted.keys()):
            raise InputError(f"{name} has no setting {key!r}")
    for key in sorted(options.keys() & (env_kwargs or {}).keys()):
        raise InputError(f"{key} and env_kwargs.{key} are both set; set only one of them")
    hints = {"num_envs": num_envs, "source": source}
    options = {key: hints[key] for key in hints if key in accepted} | options

    if is_user_env:
        env = _build_user_env(name, build, options, env_kwargs or {})
        if physics not in (None, env.physics) and has_variadic_keywords:
            env = _build_user_env(name, build, options | {"physics": physics}, env_kwargs or {})
        if physics not in (None, env.physics):
            raise InputError(f"{name} has no setting 'physics'")
    else:
        env = build(*arguments, **options)
    for variant in filter(None, (env, env.held_out)):
        if length is not None:
            vars(variant)["spec"] = dataclasses.replace(variant.spec, episode_length=length)
        apply_coverage(variant, coverage_config)
    return env


def make_d4rl_env(
    name: str,
    physics: str | None = None,
    num_envs: int = 1,
    bin_size: float | None = None,
    sum_contact_margins: bool | None = None,
) -> Env:
    """Builds `d4rl:name`. Only maze2d works without MuJoCo."""
    if name in maze2d.MAZES:
        if physics:
            raise InputError(f"d4rl:{name} has no setting 'physics'")
        if sum_contact_margins is not None:
            raise InputError(f"d4rl:{name} has no setting 'sum_contact_margins'")
        return maze2d.Maze2d(name, bin_size or 0.1)
    if name.startswith("kitchen"):
        imports.require_package("gymnasium_robotics", extra="kitchen")
    for package in ("mujoco", "gymnasium"):
        imports.require_package(package, extra="mujoco")
    from exjax.envs.physics.factories import make_d4rl

    return make_d4rl(name, physics, num_envs, bin_size, sum_contact_margins=sum_contact_margins)


def make_pixel_env(
    name: str,
    physics: str | None = None,
    num_envs: int = 1,
    bin_size: float | None = None,
    bodies: str | tuple[float, ...] | None = None,
    mass_scales_speed: bool | None = None,
    sum_contact_margins: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Env:
    """Builds `pixels:name`, where `name` is in `PIXEL_TASKS` or names any MuJoCo task."""
    if name in PIXEL_TASKS:
        name, package, extra = PIXEL_TASKS[name]
        imports.require_package(package, extra)
    elif ":" not in name:
        raise make_unknown_name_error("pixel task", name, [*PIXEL_TASKS, "<family:name>"])
    imports.require_package("mujoco", extra="mujoco")
    task = make_env(
        name,
        num_envs,
        env_kwargs=env_kwargs,
        physics=physics,
        bin_size=bin_size,
        bodies=bodies,
        mass_scales_speed=mass_scales_speed,
        sum_contact_margins=sum_contact_margins,
    )
    from exjax.envs.physics.base import Physical
    from exjax.envs.physics.pixels import PixelObservationWrapper

    if not isinstance(task, Physical):
        raise InputError(f"pixel observations need MuJoCo, and {name} is not a MuJoCo task")
    return PixelObservationWrapper(task)


def _resolve_builder(name: str) -> tuple[Any, list[str]]:
    prefix, _, env_name = name.partition(":")
    family = registry.ENVIRONMENTS.get(prefix)
    if family is None:
        if not (env_name and ("." in prefix or importlib.util.find_spec(prefix or "_"))):
            raise make_unknown_name_error("environment", name, registry.list_environment_names())
        return imports.resolve_name("environment", name, {}), []
    if env_name not in family.names and not family.open_ended:
        raise make_unknown_name_error(
            "environment", name, (f"{prefix}:{known_name}" for known_name in family.names)
        )
    for package in family.packages:
        imports.require_package(package, family.extra)
    return imports.resolve_name("environment", family.builder, {}), [env_name]


def _create_coverage_config(
    values: Mapping[str, Any], options: Mapping[str, Any]
) -> CoverageConfig:
    known_keys = [f"coverage.{field.name}" for field in dataclasses.fields(CoverageConfig)]
    for key in sorted({f"coverage.{key}" for key in values} - {*known_keys}):
        raise make_unknown_name_error("setting", key, known_keys)
    config = CoverageConfig(**values)
    if config.indices is not None and "bin_size" in options:
        raise InputError("bin_size has no effect with coverage.indices; set coverage.bin_count")
    return config


def _build_user_env(
    name: str, build: Any, options: Mapping[str, Any], env_kwargs: Mapping[str, Any]
) -> Env:
    """Calls a user's class or function, which may forward its keywords to another."""
    try:
        env = build(**{**options, **copy.deepcopy(dict(env_kwargs))})
    except TypeError as error:
        # Other type errors are faults in the user's code, and keep their traceback.
        keyword = re.search(r"(?:unexpected|values for) keyword argument '(.+?)'", str(error))
        if keyword and keyword[1] in env_kwargs:
            raise InputError(f"env_kwargs.{keyword[1]}: {name}: {error}") from error
        if keyword and keyword[1] in options:
            raise InputError(f"{name} has no setting {keyword[1]!r}") from error
        is_call_error = error.__traceback__ and error.__traceback__.tb_next is None
        if is_call_error:
            raise InputError(f"{name}: {error}; pass arguments in env_kwargs") from error
        raise
    _validate_user_env(name, env)
    vars(env)["definition"] = build  # Through `vars`, since it may be a frozen dataclass.
    return env


def _validate_user_env(name: str, env: Any) -> None:
    """Raises `InputError` for wrong shapes or dtypes, which would fail inside the training loop."""
    if not isinstance(env, Env) or not hasattr(env, "spec"):
        raise InputError(f"{name} must return an exjax.envs.base.Env with a spec")

    def simulate_step() -> Any:
        state, obs = env.reset(make_key(0))
        return state, obs, *env.step(state, jnp.zeros(env.spec.action_size))

    start_state, obs, next_state, outcome = jax.eval_shape(simulate_step)
    obs_type = f"float32[{env.spec.obs_size}]"
    for label, value, expected in [
        ("the observation of reset", obs, obs_type),
        ("the observation of step", outcome.obs, obs_type),
        ("the reward", outcome.reward, "float32[]"),
        ("terminated", outcome.terminated, "bool[]"),
        ("the state after step", next_state, _describe_arrays(start_state)),
    ]:
        if (actual := _describe_arrays(value)) != expected:
            raise InputError(f"{name}: {label} is {actual}, expected {expected}")


def _describe_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)
