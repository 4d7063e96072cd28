"""The `export` command: writes the replay buffer of a stored run as a D4RL file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from exjax.data import d4rl_writer
from exjax.data.pixel_columns import split_frame_stacks
from exjax.data.relabeling import relabel_buffer
from exjax.envs.registry import make_env
from exjax.envs.reward_function import load_reward_function
from exjax.errors import InputError
from exjax.runs.loaded_run import load
from exjax.runs.storage.output_files import validate_output_file
from exjax.utils import imports, registry


def export(
    workdir: str | Path,
    out: str | Path,
    seed: int | None = None,
    overwrite: bool = False,
    relabel: str | Callable[..., Any] | None = None,
    reward_function: str | Callable[..., Any] | None = None,
) -> int:
    """Writes a seed's replay buffer to `out`, oldest step first, and returns the number of rows.

    With `relabel`, the rewards are those of that reward function, or of that task, which must use
    the same MuJoCo model. `reward_function` accepts only the former.
    """
    if relabel is not None and reward_function is not None:
        raise InputError("relabel and reward_function both set the rewards; pass only one")
    if relabel is not None and not _is_environment_name(relabel):
        relabel, reward_function = None, relabel
    path = validate_output_file(out, overwrite)
    loaded_run = load(workdir, seed)
    buffer = loaded_run.buffer
    if not np.any(buffer.step_count > buffer.get_oldest_step()):
        raise InputError(
            f"{workdir}: the replay buffer of seed {loaded_run.seed} is empty; steps with NaN or "
            "infinity are not stored, see unstable_steps in metrics.csv"
        )
    if reward_function is not None:
        function = load_reward_function(reward_function, loaded_run.env.spec)
        buffer = relabel_buffer(buffer, function, str(workdir))
    if not isinstance(relabel, str):
        stack, chunks = loaded_run.env.spec.pixels, d4rl_writer.iterate_buffer_chunks(buffer)
        return d4rl_writer.write_tables(path, (split_frame_stacks(c, stack) for c in chunks))
    if "qpos" not in buffer.steps.extras:
        raise InputError(f"{workdir} kept no qpos and qvel; train with keep_physics=true")
    from exjax.envs.physics.relabel import relabel_steps  # MuJoCo is an optional dependency.

    model_keys = ["bodies", "mass_scales_speed", "sum_contact_margins"]
    if loaded_run.env.definition is not None:  # A user's class may build its model from them.
        model_keys.append("env_kwargs")
    task_env = make_env(relabel, **{key: loaded_run.config[key] for key in model_keys})
    table = relabel_steps(d4rl_writer.from_buffer(buffer), loaded_run.env, task_env)
    return d4rl_writer.write_tables(path, [table])


def _is_environment_name(relabel: str | Callable[..., Any]) -> bool:
    """A user's `file.py:name` is an environment if it is a class or has a factory's signature."""
    if callable(relabel):
        return False
    prefix, _, attribute = relabel.partition(":")
    if prefix in registry.ENVIRONMENTS or not (attribute or prefix.endswith(".py")):
        return True
    try:
        target = imports.resolve_name("function", relabel, {})
        parameters = inspect.signature(target).parameters.values()
    except InputError, TypeError:  # `load_reward_function` reports it.
        return False
    return inspect.isclass(target) or all(p.default is not p.empty for p in parameters)
