"""Random keys for seeds."""

import jax
import jax.numpy as jnp

from exjax.types import Array, Key

IMPLEMENTATION = "philox4x32"


def make_key(seed: int | Array) -> Key:
    """Returns a Philox key. On a CPU, each draw from the default, Threefry, is a separate loop."""
    return jax.random.key(seed, impl=IMPLEMENTATION)


def convert_key(key: Key) -> Key:
    """Returns a Philox key for any JAX key. `jax.random.key(n)` becomes `make_key(n)`."""
    if jax.random.key_impl(key) == IMPLEMENTATION:
        return key
    high, low = jax.random.key_data(key)[-2:]
    return jnp.where(high == 0, make_key(low), jax.random.fold_in(make_key(low), high))
