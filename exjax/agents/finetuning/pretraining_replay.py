"""Replay for fine-tuning: each batch mixes new steps with those of the pre-training run."""

import abc
import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from annotated_types import Gt, Le

from exjax.agents.base import BatchSize, Heir, Recency
from exjax.data.buffer import Buffer, BufferIndex
from exjax.settings import Count, Discount
from exjax.types import Array, Batch, Key, PyTree, Spec
from exjax.utils.tree_utils import select_tree

EXTRAS_BATCH_SIZE = 256  # Pre-training steps whose extras are computed at once.


class ReplayFineTuner(Heir):
    """The replay settings and the sampling that the fine-tuning agents share."""

    batch_size: BatchSize = 1024  # Transitions per update.
    n_step: Count = 3  # The number of steps in a TD target.
    discount: Discount = 0.99  # The discount per environment step.
    recency: Recency = 1.0  # Above 1, replay samples mostly recent steps.
    finished_only: bool = True  # Whether replay samples only from finished episodes.
    #: Also learn from the pre-training run's steps, if their rewards for this task are known.
    pretraining_replay: bool = False
    #: The maximum number of pre-training steps to replay, the latest first. None: all of them.
    pretraining_replay_size: Count | None = None
    #: The fraction of each batch that is sampled from the pre-training steps.
    pretraining_replay_fraction: Annotated[float, Gt(0), Le(1)] = 0.5

    @abc.abstractmethod
    def gather_batch(self, buffer: Buffer, index: BufferIndex) -> Batch:
        """Returns the n-step windows at `index`."""

    def extend_buffer(self, buffer: Buffer, state: Any, spec: Spec) -> Buffer:
        if not (size := self.pretraining_replay_size):
            return buffer
        extras = self._compute_step_extras(state, spec.make_zero_obs(), jax.random.key(0))
        # Any step may end an episode, since pre-training can have any number of environments.
        spec = dataclasses.replace(spec, terminates=True)
        return buffer.replace(pretraining=Buffer.empty(spec, size, 1, extras))

    def add_step_extras(self, state: Any, replay: Buffer, key: Key) -> Buffer:
        """Returns `replay` with the extras that this agent would have stored, such as its skill."""
        extras = jax.lax.map(
            lambda inputs: self._compute_step_extras(state, *inputs),
            (replay.steps.obs[0], jax.random.split(key, replay.rows)),
            batch_size=EXTRAS_BATCH_SIZE,
        )
        extras = jax.tree.map(lambda x: x[None], extras)
        return replay.replace(steps=replay.steps._replace(extras=extras))

    def sample(self, buffer: Buffer, key: Key) -> Batch:
        index = buffer.draw(key, self.batch_size, self.finished_only, self.recency)
        batch = self.gather_batch(buffer, index)
        if (replay := buffer.pretraining) is None:
            return batch
        replay_key, selection_key = jax.random.split(jax.random.fold_in(key, 2))
        # A longer window would charge the task policy with the explorer's later actions.
        one_step_agent = dataclasses.replace(self, n_step=1)
        replayed = one_step_agent.gather_batch(replay, replay.draw(replay_key, self.batch_size))
        # The first few new steps would otherwise be repeated many times in every batch.
        new_fraction = jnp.minimum(
            1 - self.pretraining_replay_fraction, buffer.step_count.sum() / self.batch_size
        )
        is_new = jax.random.uniform(selection_key, (self.batch_size,)) < new_fraction
        batch = batch.replace(extras={name: batch.extras[name] for name in replayed.extras})
        return jax.vmap(select_tree)(is_new | (replay.step_count[0] == 0), batch, replayed)

    def _compute_step_extras(self, state: Any, obs: Array, key: Key) -> dict[str, PyTree]:
        carry_key, action_key = jax.random.split(key)
        carry = self.begin_episode(state, None, carry_key)
        return self.step_extras(self.act(state, carry, obs, action_key, True)[1])
