"""Start states sampled ahead of a chunk, so that a reset on the device needs no host callback.

A pool depends only on the seed's key and the index of the period. It is therefore not part of a
checkpoint, and a resumed run samples the same one.
"""

import jax
import jax.numpy as jnp

from exjax.envs.base import Env
from exjax.types import Array, Key, PyTree

#: Folded into a seed's key. It is distinct from every iteration and from the evaluation streams.
START_POOL_STREAM = 2**31 + 2
#: Where episodes can terminate, a pool holds one start per this many steps of each environment.
#: A start is reused within a period only if episodes are shorter than this on average.
STEPS_PER_START = 16
MAX_TERMINATING_PERIOD = 256


def get_period(env: Env) -> int | None:
    """Returns the number of iterations that one pool serves, or None if `env` needs no pool."""
    if not env.only_reset_calls_host:
        return None
    length = env.spec.episode_length
    return min(length, MAX_TERMINATING_PERIOD) if env.spec.terminates else length


def sample_pool(env: Env, env_count: int, key: Key, iteration: int | Array) -> PyTree:
    """Returns independent (state, observation) pairs, as [env_count, slot, ...], or None.

    Episode n of an environment uses slot n modulo the slot count, which keeps the order of bodies.
    """
    if (period := get_period(env)) is None:
        return None
    # The extra start follows an unstable episode.
    start_count = 1 + (-(-period // STEPS_PER_START) if env.spec.terminates else 1)
    slot_count = -(-start_count // env.spec.bodies) * env.spec.bodies
    key = jax.random.fold_in(jax.random.fold_in(key, START_POOL_STREAM), iteration // period)
    indices = jnp.arange(env_count)[:, None] + jnp.arange(slot_count)
    return jax.vmap(jax.vmap(env.reset_initial))(jax.random.split(key, indices.shape), indices)


def get_start(pool: PyTree, episode_index: Array) -> tuple[PyTree, Array]:
    """Returns the initial (state, observation) of `episode_index`, from one environment's pool."""
    return jax.tree.map(lambda leaf: leaf[episode_index % len(leaf)], pool)
