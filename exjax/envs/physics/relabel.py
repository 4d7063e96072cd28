"""Recomputes the rewards of stored steps for another task."""

import jax
import numpy as np

from exjax.envs.base import Env
from exjax.envs.physics.base import Physical
from exjax.envs.physics.model_comparison import serialize_model
from exjax.envs.physics.view import INPUT_FIELDS, STATE_FIELDS
from exjax.errors import InputError, RunError
from exjax.utils.prng import make_key

BATCH_SIZE = 1024  # Rows per simulated batch.


def relabel_steps(steps: dict[str, np.ndarray], source: Env, task: Env) -> dict[str, np.ndarray]:
    """Returns `steps` with the rewards of `task`, by simulating each step from its stored state.

    A task that samples a goal uses one goal for all steps, as D4RL's datasets do.
    """
    if not (
        isinstance(task, Physical)
        and isinstance(source, Physical)
        and _has_same_model(task, source)
    ):
        raise InputError("relabeling requires a task with the same MuJoCo model as the run")
    if not task.has_reward:
        raise InputError("relabeling requires a task with a reward")
    if type(task).init_memory is not Physical.init_memory:
        raise InputError("cannot relabel: this task's rewards depend on the episode's history")
    if not np.array_equal(task.masses, source.masses):
        raise InputError("relabeling requires a task with the same bodies as the run")
    names = [
        name for name in (*STATE_FIELDS, *INPUT_FIELDS, "time", "body") if f"infos/{name}" in steps
    ]
    reward = jax.jit(jax.vmap(lambda state, action: task.step(state, action)[1].reward))
    row_count, batches = len(steps["actions"]), []
    for start in range(0, row_count, BATCH_SIZE):
        rows = np.arange(start, start + min(BATCH_SIZE, row_count)) % row_count
        states = task.restore_state(
            {name: steps[f"infos/{name}"][rows] for name in names}, make_key(0)
        )
        batches.append(reward(states, steps["actions"][rows]))
    rewards = np.concatenate(batches)[:row_count]
    if not np.isfinite(rewards).all():
        raise RunError(f"step {np.argmin(np.isfinite(rewards))} was unstable when simulated again")
    return steps | {"rewards": rewards}


def _has_same_model(task: Physical, source: Physical) -> bool:
    if type(task) is type(source) and type(task).__module__.startswith("exjax."):
        return True  # The tasks of one built-in class may differ in the position of a target.
    has_same_steps = (task.substeps, task.repeat) == (source.substeps, source.repeat)
    return has_same_steps and serialize_model(task.model) == serialize_model(source.model)
