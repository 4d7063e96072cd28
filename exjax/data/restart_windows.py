"""Windows that treat termination as a transition to the start of the episode."""

import jax.numpy as jnp

from exjax.data.buffer import Buffer, BufferIndex
from exjax.types import Array, Batch


def redirect_to_start(
    buffer: Buffer, index: BufferIndex, windows: Batch, discount: float | Array
) -> Batch:
    """Returns `windows`, with each terminated one continuing at its episode's first state.

    If the buffer has overwritten that state, the episode's oldest stored state replaces it.
    """
    first_step = jnp.maximum(buffer.at(index)[1].start, buffer.get_oldest_step()[index.env])
    first_obs = buffer.get_obs_after(BufferIndex(index.env, first_step), 0)
    is_terminated = windows.discount == 0
    return windows.replace(
        next_obs=jnp.where(is_terminated[:, None], first_obs, windows.next_obs),
        discount=jnp.where(
            is_terminated, discount ** buffer.count_remaining_steps(index), windows.discount
        ),
    )
