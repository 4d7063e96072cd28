"""Converts between frame stacks and the image and state columns of a D4RL table."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from exjax.types import Array, FrameStack

#: For each column that can hold frame stacks, the column that receives their states.
STATE_COLUMNS = {
    "observations": "infos/state",
    "next_observations": "infos/next_state",
    "infos/goal": "infos/goal_state",
}


def split_frame_stacks(table: dict[str, Any], stack: FrameStack | None) -> dict[str, Any]:
    """Returns `table` with [N, row, column, depth × RGB] images, oldest frame first.

    Without a `stack`, the observations are states and `table` is unchanged.
    """
    if stack is None:
        return table
    columns: dict[str, Any] = {}
    for name in STATE_COLUMNS.keys() & table.keys():
        images = np.moveaxis(np.asarray(stack.images(table[name])), 1, -2)
        columns[name] = images.reshape(len(images), stack.side, stack.side, 3 * stack.depth)
        columns[STATE_COLUMNS[name]] = np.asarray(stack.get_state(table[name]))
    return table | columns


def join_frame_stacks(images: Array, stack: FrameStack) -> Array:
    """Converts the images of `split_frame_stacks` to observations, with states of zero."""
    frames = jnp.moveaxis(images.reshape(*images.shape[:-1], stack.depth, 3), -2, -4)
    frames = frames.reshape(*images.shape[:-3], stack.depth, stack.image_size)
    states = jnp.zeros((*frames.shape[:-1], stack.frame_size - stack.image_size), frames.dtype)
    return jnp.concatenate([frames, states], -1).reshape(*images.shape[:-3], -1)
