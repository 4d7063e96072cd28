"""Trajectory windows and returns of a dataset, which is a single-environment `Buffer`."""

import jax
import jax.numpy as jnp
from flax import struct

from exjax.data.buffer import Buffer, BufferIndex
from exjax.types import Array, Batch, Key

#: One in `HELD_OUT_EVERY` blocks is held out, and a block has at most `BLOCK_ROWS` rows.
HELD_OUT_EVERY, BLOCK_ROWS = 20, 1000
#: The key in `steps.extras` of the flags of terminal steps after which the recording continues.
TERMINAL_KEY = "terminal"


class IndexSampler(struct.PyTreeNode):
    """Samples uniformly from the rows that a mask selects."""

    cumulative_count: Array  # [row]: the inclusive cumulative sum of the mask.

    @classmethod
    def from_mask(cls, mask: Array) -> IndexSampler:
        return cls(jnp.cumsum(mask, dtype=jnp.int32))

    @property
    def count(self) -> Array:
        return self.cumulative_count[-1]

    def draw(self, key: Key, size: int) -> BufferIndex:
        ranks = jax.random.randint(key, (size,), 0, self.count)
        return BufferIndex(
            jnp.zeros(size, jnp.int32), jnp.searchsorted(self.cumulative_count, ranks, "right")
        )


def list_all_rows(buffer: Buffer) -> BufferIndex:
    return BufferIndex(jnp.zeros(buffer.rows, jnp.int32), jnp.arange(buffer.rows))


def split_windows(buffer: Buffer, *spans: int) -> list[tuple[IndexSampler, IndexSampler]]:
    """Returns (training, held-out) samplers of window starts, for each length in `spans`."""
    rows = list_all_rows(buffer)
    block = max(min(BLOCK_ROWS, buffer.rows // HELD_OUT_EVERY), 2 * max(spans))
    period = min(HELD_OUT_EVERY * block, buffer.rows)

    def split_starts(span: int) -> tuple[IndexSampler, IndexSampler]:
        fits = buffer.count_remaining_steps(rows) >= span
        first, last = (row % period >= period - block for row in (rows.step, rows.step + span - 1))
        training, held_out = fits & ~first & ~last, fits & first & last
        return IndexSampler.from_mask(training), IndexSampler.from_mask(held_out)

    return [split_starts(span) for span in spans]


def gather_states(buffer: Buffer, index: BufferIndex, offsets: Array) -> Array:
    """Returns [index, offset, obs_size]. The last observation repeats past an episode's end."""
    return buffer.get_obs_after(BufferIndex(index.env[:, None], index.step[:, None]), offsets)


def gather_actions(buffer: Buffer, index: BufferIndex, offsets: Array) -> Array:
    return buffer.steps.action[index.env[:, None], index.step[:, None] + offsets]


def gather_td_batch(
    buffer: Buffer, index: BufferIndex, n_step: int, discount: float | Array
) -> Batch:
    """Returns `n_step` transitions whose returns also end at each step flagged `TERMINAL_KEY`."""
    batch = buffer.get_n_step_batch(index, n_step, discount)
    if TERMINAL_KEY not in buffer.steps.extras:
        return batch
    offsets = jnp.arange(n_step)
    rows = index.env[:, None], (index.step[:, None] + offsets) % buffer.rows
    in_episode = offsets < buffer.count_remaining_steps(index)[:, None]
    is_terminal = buffer.steps.extras[TERMINAL_KEY][rows] & in_episode
    is_counted = in_episode & (jnp.cumsum(is_terminal, axis=1) == is_terminal)
    return batch.replace(
        reward=jnp.sum(discount**offsets * buffer.steps.reward[rows], axis=1, where=is_counted),
        discount=jnp.where(is_terminal.any(1), 0.0, batch.discount),
    )


def count_steps_to_reward(buffer: Buffer) -> Array:
    """Returns [row]: the step count through the episode's next positive reward, or infinity."""
    rows = list_all_rows(buffer)
    next_reward_row = jax.lax.cummin(
        jnp.where(buffer.steps.reward[0] > 0, rows.step, buffer.rows), reverse=True
    )
    steps = next_reward_row - rows.step + 1
    return jnp.where(steps <= buffer.count_remaining_steps(rows), steps, jnp.inf)


def compute_return_after_end(
    buffer: Buffer, index: BufferIndex, discount: float | Array, limit: int
) -> Array:
    """Returns [index]: Σ γᵏ·r from the episode's end to step `limit`, repeating its last reward."""
    remaining, (_, episode) = buffer.count_remaining_steps(index), buffer.at(index)
    reward = buffer.steps.reward[index.env, index.step + remaining - 1]
    repeats = (1 - discount ** jnp.maximum(limit - episode.length, 0)) / (1 - discount)
    return discount**remaining * reward * repeats


def compute_returns_to_go(
    buffer: Buffer, discount: float | Array, terminal_reward: float | None
) -> Array:
    """Returns [row]: Σ γᵏ·r to the episode's end. `terminal_reward` replaces a terminal step's."""
    rows = list_all_rows(buffer)
    last, reward = buffer.count_remaining_steps(rows) == 1, buffer.steps.reward[0]
    if terminal_reward is not None:
        reward = jnp.where(last & buffer.at(rows)[1].terminated, terminal_reward, reward)

    def accumulate_return(next_return: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = step[0] + jnp.where(step[1], 0.0, discount * next_return)
        return total, total

    return jax.lax.scan(accumulate_return, jnp.float32(0), (reward, last), reverse=True)[1]
