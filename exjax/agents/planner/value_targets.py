"""The planner's value targets: discounted returns, or the number of steps to a goal."""

from typing import NamedTuple

import jax.numpy as jnp

from exjax.data import trajectory_sampling
from exjax.data.buffer import Buffer, BufferIndex
from exjax.settings import Count, Discount, Settings
from exjax.types import Array, Batch, Spec


class ReturnAnnotations(NamedTuple):
    """Annotations for each row of a dataset."""

    starts: trajectory_sampling.IndexSampler  # The rows at which training plans may start.
    steps_to_goal: Array  # Infinite if the episode reaches no goal.
    returns: Array  # Scaled to [-1, 1].


class ValueTargetConfig(Settings):
    discount: Discount = 0.997  # The discount per environment step.
    #: Whether a positive reward marks a goal, so that each step before it costs 1. None: as the
    #: environment declares.
    goal: bool | None = None
    #: If set, training plans stop at the goal, and start at most this many steps before it.
    max_steps_to_goal: Count | None = None
    terminal_reward: float | None = None  # Replaces a terminal step's reward in the plans' returns.
    per_step: bool = False  # Multiplies rewards by 1 − discount, so that values are means.

    def is_goal_task(self, spec: Spec) -> bool:
        return spec.has_sparse_goal_reward if self.goal is None else self.goal

    def compute_return_annotations(self, buffer: Buffer, spec: Spec) -> ReturnAnnotations:
        """Returns the plan starts, steps to the goal and scaled returns of `buffer`."""
        steps, all_rows = jnp.full(buffer.rows, jnp.inf), jnp.ones(buffer.rows, bool)
        if not self.is_goal_task(spec):
            returns = trajectory_sampling.compute_returns_to_go(
                buffer, self.discount, self.terminal_reward
            )
            if spec.final_reward_repeats:
                rows = trajectory_sampling.list_all_rows(buffer)
                returns += trajectory_sampling.compute_return_after_end(
                    buffer, rows, self.discount, spec.episode_length
                )
            return ReturnAnnotations(
                trajectory_sampling.IndexSampler.from_mask(all_rows),
                steps,
                _normalize_range(returns),
            )
        steps = trajectory_sampling.count_steps_to_reward(buffer)
        limit = self.max_steps_to_goal or spec.episode_length
        at_goal = buffer.steps.reward[0] > 0
        stays_at_goal = at_goal & jnp.roll(at_goal, 1)
        starts = (steps <= limit) & ~stays_at_goal if self.max_steps_to_goal else all_rows
        return ReturnAnnotations(
            trajectory_sampling.IndexSampler.from_mask(starts),
            steps,
            _normalize_range(-jnp.minimum(steps, limit)),
        )

    def clip_offsets(
        self, annotations: ReturnAnnotations, index: BufferIndex, offsets: Array
    ) -> Array:
        """Returns `offsets`, capped at the steps to the goal if `max_steps_to_goal` is set."""
        if not self.max_steps_to_goal:
            return offsets
        return jnp.minimum(offsets, annotations.steps_to_goal[index.step, None]).astype(jnp.int32)

    def gather_strides(
        self,
        buffer: Buffer,
        annotations: ReturnAnnotations,
        index: BufferIndex,
        spec: Spec,
        stride: int,
    ) -> Batch:
        """Returns `stride`-step transitions at `index`. With a goal, each step before it is −1."""
        batch = buffer.get_n_step_batch(index, stride, self.discount)
        if self.is_goal_task(spec):
            steps = annotations.steps_to_goal[index.step]
            discount = jnp.where(steps <= stride, 0.0, batch.discount)
            cost_discount = jnp.where(steps <= stride, self.discount ** (steps - 1), batch.discount)
            batch = batch.replace(
                reward=(cost_discount - 1) / (1 - self.discount), discount=discount
            )
        elif spec.final_reward_repeats:
            ends_episode = buffer.count_remaining_steps(index) <= stride
            tail_return = trajectory_sampling.compute_return_after_end(
                buffer, index, self.discount, spec.episode_length
            )
            batch = batch.replace(
                reward=batch.reward + ends_episode * tail_return,
                discount=~ends_episode * batch.discount,
            )
        return batch.replace(reward=batch.reward * (1 - self.discount)) if self.per_step else batch


def _normalize_range(values: Array) -> Array:
    """Returns `values` mapped linearly onto [-1, 1]."""
    return 2 * (values - values.min()) / jnp.maximum(jnp.ptp(values), 1e-12) - 1
