"""Scoring plans by TLDR's temporal distance to a goal."""

import dataclasses
from typing import ClassVar

import chex
import flax.linen as nn
import jax.numpy as jnp

from exjax.agents.planner.agent import PlannerCarry
from exjax.agents.planner.scorers import PlanScorer, ScorerBatch
from exjax.learners.temporal_distance import EncoderState, TemporalDistanceEncoder
from exjax.networks.layers import compute_safe_norm
from exjax.networks.optimizers import AdamWConfig
from exjax.settings import NonNegative, NonNegativeInt, UnitInterval
from exjax.types import Array, Features, Key, Metrics

MAX_STEP_LENGTH = 1.5  # The encoder's constraint of 1 is soft.


def compute_revisit_penalty(points: Array, history: Array, history_count: Array) -> Array:
    """Returns Σ_q exp(−‖p − q‖²), [...].

    Args:
        points: p, [..., d].
        history: q, [n, d].
        history_count: The number of valid rows at the start of `history`.
    """
    chex.assert_shape(history, (None, points.shape[-1]))
    squared_distances = jnp.sum(points**2, -1, keepdims=True) + jnp.sum(history**2, -1)
    squared_distances -= 2 * jnp.matmul(points, history.T, precision="highest")
    return jnp.sum(jnp.exp(-squared_distances), -1, where=jnp.arange(len(history)) < history_count)


def compute_goal_distance_score(
    points: Array,
    goal: Array,
    history: Array,
    history_count: Array,
    step_discount: float | Array = 1.0,
    revisit_weight: float | Array = 0.0,
    jump_weight: float | Array = 0.0,
) -> Array:
    """Returns d_0 − Σ_h γ^h·c_h / Σ_h γ^h over h ≥ 1, [plans].

    d_h = ‖p_h − g‖, and c_h = d_h + w_r·min(d_h, 1)·revisit(p_h) + w_j·jump_h, where jump_h sums
    the excess of each step's length over `MAX_STEP_LENGTH` up to h.

    Args:
        points: p, the embedded plans, [plans, horizon, d].
        goal: g, [d].
        history: The embedded recent states, [n, d]. See `compute_revisit_penalty`.
        history_count: The number of valid rows at the start of `history`.
        step_discount: γ.
        revisit_weight: w_r.
        jump_weight: w_j.
    """
    chex.assert_rank(points, 3)
    chex.assert_shape(goal, points.shape[-1:])
    points, history = points - goal, history - goal
    distances = compute_safe_norm(points)
    jumps = nn.relu(compute_safe_norm(jnp.diff(points, axis=1)) - MAX_STEP_LENGTH).cumsum(1)
    revisits = compute_revisit_penalty(points[:, 1:], history, history_count)
    revisits = jnp.minimum(distances[:, 1:], 1) * revisits  # Staying at the goal is not penalized.
    costs = distances[:, 1:] + revisit_weight * revisits + jump_weight * jumps
    weights = step_discount ** jnp.arange(costs.shape[1])
    return distances[:, 0] - costs @ weights / weights.sum()


class TemporalDistanceScorer(PlanScorer):
    """Scores a plan by the mean decrease of the distance to the goal over its states."""

    encoder: TemporalDistanceEncoder = TemporalDistanceEncoder()  # The temporal distance encoder.
    #: Discount on a plan's later states. At 0, only the next one counts.
    patience: UnitInterval = 1.0
    #: Uses the Euclidean distance between observations instead.
    use_euclidean_distance: bool = False
    #: Weight of the penalty for revisiting recent states, which escapes local minima.
    trail_weight: NonNegative = 0.0
    history_length: NonNegativeInt = 100  # The number of recent states in that penalty.
    #: Weight of the penalty for steps longer than the encoder allows.
    jump_weight: NonNegative = 0.0

    needs_goal: ClassVar[bool] = True

    def init(self, key: Key, plan: Array) -> EncoderState:
        return self.encoder.init(key, plan.shape[-1])

    def update(
        self, state: EncoderState, batch: ScorerBatch, total_steps: int
    ) -> tuple[EncoderState, Metrics]:
        learning_rate = AdamWConfig(learning_rate=self.encoder.learning_rate).compute_learning_rate(
            state.phi.steps, total_steps
        )
        encoder = dataclasses.replace(self.encoder, learning_rate=learning_rate)  # type: ignore[arg-type]
        return encoder.update(state, batch.strides.obs, batch.strides.next_obs)

    def embed_observations(self, state: EncoderState, feature_fn: Features, obs: Array) -> Array:
        """Returns φ(`obs`), in units of strides, or `obs` if `use_euclidean_distance`."""
        return (
            obs
            if self.use_euclidean_distance
            else self.encoder.encode_normalized(state, feature_fn(obs))
        )

    def score_plans(
        self, state: EncoderState, feature_fn: Features, plans: Array, carry: PlannerCarry
    ) -> Array:
        goal, points, history = (
            self.embed_observations(state, feature_fn, x)
            for x in (carry.goal, plans, carry.observation_history)
        )
        return compute_goal_distance_score(
            points,
            goal,
            history,
            carry.episode_step,
            self.patience,
            self.trail_weight,
            self.jump_weight,
        )
