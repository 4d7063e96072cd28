"""Loads a loop state from a checkpoint of any format."""

import jax.numpy as jnp

from exjax.data import d4rl_writer
from exjax.envs.base import Env
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.training.loop import LoopState
from exjax.types import Array


def load_state(checkpoints: CheckpointStore, step: int, shapes: LoopState, env: Env) -> LoopState:
    state = checkpoints.load(step, shapes.replace(visits=None))
    return state.replace(visits=load_visits(checkpoints, step, shapes, env))


def load_visits(
    checkpoints: CheckpointStore, step: int, shapes: LoopState, env: Env
) -> Array | None:
    """Returns the visit counts, recomputed from the buffer if the checkpoint has none.

    Format 1 runs in unbounded environments may have none.
    """
    if env.bins is None or shapes.visits is None:
        return None
    if checkpoints.has_array(step, "visits"):
        return checkpoints.load(step, shapes.visits, "visits")
    buffer = checkpoints.load(step, shapes.buffer, "buffer")
    next_obs = d4rl_writer.from_buffer(buffer)["next_observations"]
    visits = jnp.zeros(env.bins.reachable.shape, jnp.int32)
    return env.bins.count(
        visits, env.position(jnp.asarray(next_obs)), jnp.ones(len(next_obs), bool)
    )
