"""The replay buffer: one ring buffer of steps per environment, and a table of their episodes.

An observation is stored once, in the row of the action taken from it. An episode's latest
observation has no action yet, and is stored in the episode table. An automatic reset therefore
overwrites nothing, and the write position is the end of the unfinished episode.

Only the newest frame of a frame stack is stored. Reads rebuild the stack from the preceding rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from exjax.types import Array, Batch, Key, PyTree, Spec

#: A uniform float32 has this many values in [0, 1), so it would skip rows of a larger buffer.
#: A larger dataset is sampled with integers, and `recency` is ignored.
MAX_ROWS = 2**23
#: An episode entry holds several images, so a pixel buffer has one entry per this many steps.
#: If the mean episode is shorter, the buffer holds fewer steps.
STEPS_PER_PIXEL_EPISODE = 25


class Transition(NamedTuple):
    """One step in each environment."""

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    done: Array  # The episode was terminated, truncated or aborted.
    valid: Array  # An invalid step is not stored, though it can end its episode.
    step_extras: dict[str, PyTree]
    episode_extras: dict[str, PyTree]


class StepTable(NamedTuple):
    """Per-step arrays of shape [environment, row, ...]."""

    obs: Array
    action: Array
    reward: Array
    episode: Array  # The number of earlier episodes in this environment.
    time: Array  # The step's index in its episode.
    extras: dict[str, PyTree]


class EpisodeTable(NamedTuple):
    """Per-episode arrays of shape [environment, episode index modulo `Buffer.slots`, ...]."""

    last_obs: Array
    start: Array  # The `BufferIndex.step` of the episode's first step.
    length: Array
    terminated: Array
    extras: dict[str, PyTree]


class BufferIndex(NamedTuple):
    """Indices of stored steps. `step` counts all of an environment's steps, and does not wrap."""

    env: Array
    step: Array


class Buffer(struct.PyTreeNode):
    steps: StepTable
    episodes: EpisodeTable
    step_count: Array  # [environment], steps stored so far
    episode_count: Array  # [environment], episodes finished so far
    current_episode_length: Array  # [environment], steps of the unfinished episode
    depth: int = struct.field(pytree_node=False, default=1)  # Frames in a stack.
    #: In fine-tuning, the steps of the pre-training run. No method of this buffer reads them.
    pretraining: Buffer | None = None

    @classmethod
    def empty(
        cls,
        spec: Spec,
        capacity: int,
        num_envs: int,
        step_extras: dict[str, PyTree] | None = None,
        episode_extras: dict[str, PyTree] | None = None,
    ) -> Buffer:
        """Returns a buffer for at least `capacity` steps. The extras are single-step examples."""
        depth = spec.pixels.depth if spec.pixels else 1
        row_count = -(-capacity // num_envs) + depth - 1
        slot_count = row_count // spec.episode_length + 2
        if spec.terminates:
            slot_count = (
                max(slot_count, row_count // STEPS_PER_PIXEL_EPISODE) if spec.pixels else row_count
            )
        obs = spec.make_zero_obs()[: spec.obs_size // depth]
        action, zero = jnp.zeros(spec.action_size), jnp.int32(0)

        def allocate_table(example: PyTree, size: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((num_envs, size, *x.shape), x.dtype), example)

        counters = "step_count", "episode_count", "current_episode_length"
        return cls(
            allocate_table(
                StepTable(obs, action, jnp.float32(0), zero, zero, step_extras or {}), row_count
            ),
            allocate_table(
                EpisodeTable(obs, zero, zero, jnp.array(False), episode_extras or {}), slot_count
            ),
            **{name: jnp.zeros(num_envs, jnp.int32) for name in counters},
            depth=depth,
            pretraining=None,
        )

    @property
    def rows(self) -> int:
        return self.steps.time.shape[1]

    @property
    def slots(self) -> int:
        return self.episodes.length.shape[1]

    def add(self, transition: Transition) -> Buffer:
        envs = jnp.arange(len(self.step_count))

        def write_rows(table: PyTree, position: Array, size: int, values: PyTree) -> PyTree:
            rows = jnp.where(transition.valid, position % size, size)
            return jax.tree.map(
                lambda x, v: x.at[envs, rows].set(v, mode="drop", unique_indices=True),
                table,
                values,
            )

        start, length = (
            self.step_count - self.current_episode_length,
            self.current_episode_length + transition.valid,
        )
        obs, next_obs = (
            x[:, -self.steps.obs.shape[-1] :] for x in (transition.obs, transition.next_obs)
        )
        step = StepTable(
            obs,
            transition.action,
            transition.reward,
            self.episode_count,
            self.current_episode_length,
            transition.step_extras,
        )
        episode = EpisodeTable(
            next_obs, start, length, transition.terminated, transition.episode_extras
        )
        return self.replace(
            steps=write_rows(self.steps, self.step_count, self.rows, step),
            episodes=write_rows(self.episodes, self.episode_count, self.slots, episode),
            step_count=self.step_count + transition.valid,
            episode_count=self.episode_count + (transition.done & (length > 0)),
            current_episode_length=jnp.where(transition.done, 0, length),
        )

    def trim_unwritten_rows(self) -> Buffer:
        """Returns a host copy for checkpoints, without the rows that were never written."""
        host = jax.device_get(self)
        rows, slots = host.step_count.max() + 1, host.episode_count.max() + 1
        return host.replace(
            steps=jax.tree.map(lambda x: x[:, :rows], host.steps),
            episodes=jax.tree.map(lambda x: x[:, :slots], host.episodes),
        )

    def get_oldest_step(self) -> Array:
        """Returns [environment]: the oldest step none of whose data has been overwritten."""
        # Aborted episodes are short, so the episode table can fill before the step table does.
        newest_episode = self.episode_count - (self.current_episode_length == 0)
        envs, next_slot = jnp.arange(len(self.step_count)), (newest_episode + 1) % self.slots
        oldest_in_ring = self.step_count - self.rows + self.depth - 1
        return jnp.maximum(self.episodes.start[envs, next_slot], oldest_in_ring)

    def list_steps(self) -> tuple[Any, Any]:
        """Returns the `BufferIndex` fields of all stored steps in order, as NumPy arrays."""
        oldest, end = jax.device_get((self.get_oldest_step(), self.step_count))
        steps = [np.arange(*span, dtype=np.int32) for span in zip(oldest, end, strict=True)]
        return np.repeat(np.arange(len(end), dtype=np.int32), end - oldest), np.concatenate(steps)

    def draw(
        self, key: Key, size: int, finished_only: bool = False, recency: float | Array = 1.0
    ) -> BufferIndex:
        """Samples `size` indices of stored steps, with replacement.

        A step's age, as a fraction of its environment's stored steps, is u^recency for a uniform u.
        A `recency` of 1 is uniform, and a larger one favors recent steps. `finished_only` excludes
        unfinished episodes, unless no episode has finished.
        """
        oldest, end = self.get_oldest_step(), self.step_count
        if finished_only:
            finished_end = end - self.current_episode_length
            end = jnp.where(jnp.any(finished_end > oldest), finished_end, end)
        counts = jnp.maximum(end - oldest, 0)
        u_env, u_age = jax.random.uniform(key, (2, size))
        env = jnp.sum(jnp.cumsum(counts) <= u_env[:, None] * counts.sum(), axis=1)
        age = (u_age**recency * counts[env]).astype(jnp.int32)
        if self.rows > MAX_ROWS:
            age = jax.random.randint(jax.random.fold_in(key, 1), (size,), 0, counts[env])
        return BufferIndex(env, end[env] - 1 - jnp.minimum(age, counts[env] - 1))

    def at(self, index: BufferIndex) -> tuple[StepTable, EpisodeTable]:
        """Returns the steps at `index` and their episodes."""
        step, episode = self._get_entries(index)
        return step._replace(obs=self.get_obs_after(index, 0)) if self.depth > 1 else step, episode

    def count_remaining_steps(self, index: BufferIndex) -> Array:
        """Returns the number of stored steps from `index`, inclusive, to the end of its episode."""
        step, episode = self._get_entries(index)
        return episode.length - step.time

    def get_obs_after(self, index: BufferIndex, offset: Array | int) -> Array:
        """Returns the observation `offset` steps after `index`, or the episode's last one."""
        if self.depth == 1:
            return self._get_frame_after(index, offset)
        newest_offset, start_offset = (
            jnp.minimum(offset, self.count_remaining_steps(index)),
            -self._get_entries(index)[0].time,
        )
        offsets = [
            jnp.maximum(newest_offset - age, start_offset) for age in reversed(range(self.depth))
        ]
        return jnp.concatenate(
            [self._get_frame_after(index, frame_offset) for frame_offset in offsets], -1
        )

    def get_n_step_batch(
        self,
        index: BufferIndex,
        n_step: int,
        discount: float | Array,
        period: int | None = None,
        max_length: Array | None = None,
    ) -> Batch:
        """Returns the `n_step` transitions that start at `index`.

        A window is truncated at its episode's end, and at each multiple of `period` episode steps.
        `max_length` is a further limit, which may be traced.
        """
        step, episode = self.at(index)
        remaining = self.count_remaining_steps(index)
        length = jnp.minimum(remaining, n_step)
        if max_length is not None:
            length = jnp.minimum(length, max_length)
        if period is not None:
            length = jnp.minimum(length, period - step.time % period)
        offsets = jnp.arange(n_step)
        rewards = self.steps.reward[index.env[:, None], (index.step[:, None] + offsets) % self.rows]
        powers = discount ** jnp.arange(n_step + 1)
        return Batch(
            obs=step.obs,
            action=step.action,
            reward=jnp.sum(powers[:-1] * rewards, axis=1, where=offsets < length[:, None]),
            discount=jnp.where(episode.terminated & (length == remaining), 0.0, powers[length]),
            next_obs=self.get_obs_after(index, length),
            extras=step.extras | episode.extras,
        )

    def _get_entries(self, index: BufferIndex) -> tuple[StepTable, EpisodeTable]:
        step = jax.tree.map(lambda x: x[index.env, index.step % self.rows], self.steps)
        return step, jax.tree.map(lambda x: x[index.env, step.episode % self.slots], self.episodes)

    def _get_frame_after(self, index: BufferIndex, offset: Array | int) -> Array:
        _, episode = self._get_entries(index)
        later_obs = self.steps.obs[index.env, (index.step + offset) % self.rows]
        return jnp.where(
            (offset < self.count_remaining_steps(index))[..., None], later_obs, episode.last_obs
        )
