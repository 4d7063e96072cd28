"""Metrics of episodes, whose transitions have shape [time, episode, ...]."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import scipy

from exjax.data.buffer import Transition
from exjax.envs.base import Env
from exjax.envs.goal_set import GoalSet
from exjax.envs.goal_task import GoalTask
from exjax.types import Array, Metrics

#: The name, or the prefix, of each metric that counts episodes that ended in NaN or infinity.
UNSTABLE_EPISODES = "unstable_episodes"
#: The prefixes of the metrics that are computed from evaluation episodes.
EPISODE_SCORES = (
    *("return", "normalized_score", "goals_reached", "goal_distance"),
    *("success_rate", "effect_of", "plans_through_walls"),
)


def count_incomplete_episodes(transitions: Transition) -> Array:
    return jnp.sum(~jnp.any(transitions.done & transitions.valid, axis=0))


def count_unstable_episodes(metrics: Mapping[str, float]) -> int:
    """Returns the total in one evaluation's `metrics`, including its ablations."""
    return int(sum(metrics[name] for name in metrics if name.startswith(UNSTABLE_EPISODES)))


def mask_unstable_scores(metrics: Metrics, transitions: Transition) -> Metrics:
    """Replaces every score with NaN if any episode in `transitions` is unstable.

    A truncated episode biases the mean, and so does averaging only the stable episodes.
    """
    is_stable = count_incomplete_episodes(transitions) == 0
    return {name: jnp.where(is_stable, value, jnp.nan) for name, value in metrics.items()}


def compute_returns(transitions: Transition, from_first_hit: bool = False) -> Array:
    """Returns [episode]. With `from_first_hit`, each step earns the highest reward so far."""
    rewards = jnp.where(transitions.valid, transitions.reward, 0.0)
    return jnp.sum(jax.lax.cummax(rewards) if from_first_hit else rewards, axis=0)


def compute_successes(transitions: Transition) -> Array:
    """Returns [episode]: 1 if the environment's own goal test passed at any step, else 0."""
    return jnp.where(transitions.valid, transitions.step_extras["success"], 0.0).max(0)


def compute_primary_metric(env: Env, transitions: Transition) -> Array:
    """Returns [episode] values, whose mean is goals reached, else normalized score, else return.

    With `uses_first_hit_score`, the normalized score is `normalized_score_first_hit`. For an agent
    that is given the environment's own goals, the mean is `success_rate`.
    """
    if env.goal_task and "goal" in transitions.episode_extras:
        return compute_successes(transitions)
    if goal_set := _get_evaluated_goal_set(env, transitions):
        is_reached = goal_set.is_reached(
            transitions.next_obs, transitions.episode_extras["goal"][0]
        )
        return goal_set.count * jnp.float32((transitions.valid & is_reached).any(0))
    scoring = env.return_scoring
    return scoring.normalize_returns(compute_returns(transitions, scoring.uses_first_hit_score))


def compute_task_metrics(env: Env, transitions: Transition) -> Metrics:
    if goal_set := _get_evaluated_goal_set(env, transitions):
        return {
            "goals_reached": compute_primary_metric(env, transitions).mean(),
            "goal_distance": _compute_final_distance(goal_set, transitions),
        }
    metrics = (
        env.return_scoring.compute_metrics(compute_returns(transitions)) if env.has_reward else {}
    )
    if env.return_scoring.uses_first_hit_score:
        metrics["normalized_score_first_hit"] = compute_primary_metric(env, transitions).mean()
    if env.goal_task:
        metrics["success_rate"] = compute_successes(transitions).mean()
        if "goal" in transitions.episode_extras:
            metrics["goal_distance"] = _compute_final_distance(env.goal_task, transitions)
    return metrics


def compute_plan_metrics(env: Env, transitions: Transition) -> Metrics:
    """Returns, in a maze, the fraction of steps at which the current plan crosses a wall."""
    crosses_wall = env.wall_map.crosses_wall if env.wall_map else None
    if "plan" not in transitions.step_extras or crosses_wall is None:
        return {}

    def has_wall_crossing(plan: Array) -> Array:
        return jax.vmap(crosses_wall)(plan[:-1], plan[1:]).any()

    is_crossing = jax.lax.map(jax.vmap(has_wall_crossing), transitions.step_extras["plan"])
    return {
        "plans_through_walls": jnp.sum(is_crossing & transitions.valid) / transitions.valid.sum()
    }


def compute_episode_metrics(env: Env, transitions: Transition) -> Metrics:
    """Returns the number of unstable episodes, and the scores, which are NaN unless it is zero."""
    metrics = compute_task_metrics(env, transitions) | compute_plan_metrics(env, transitions)
    return mask_unstable_scores(metrics, transitions) | {
        UNSTABLE_EPISODES: count_incomplete_episodes(transitions)
    }


def compare_ablation(
    env: Env, component: str, transitions: Transition, ablated_transitions: Transition
) -> Metrics:
    """Returns the scores of `ablated_transitions`, which lack `component`, and its effect.

    The effect is the mean gain in `compute_primary_metric`, with a 95% paired t interval.
    """
    metrics = {
        f"{name}_no_{component}": value
        for name, value in compute_episode_metrics(env, ablated_transitions).items()
    }
    ablated_scores = compute_primary_metric(env, ablated_transitions)
    gains = compute_primary_metric(env, transitions) - ablated_scores
    effect = {f"effect_of_{component}": gains.mean()}
    if (episode_count := len(gains)) > 1:
        t_quantile = float(scipy.stats.t.ppf(0.975, episode_count - 1))
        margin = t_quantile * gains.std(ddof=1) / episode_count**0.5
        effect[f"effect_of_{component}_low"] = gains.mean() - margin
        effect[f"effect_of_{component}_high"] = gains.mean() + margin
    effect = mask_unstable_scores(mask_unstable_scores(effect, transitions), ablated_transitions)
    return metrics | effect


def _get_evaluated_goal_set(env: Env, transitions: Transition) -> GoalSet | None:
    return env.goal_set if "goal" in transitions.episode_extras and not env.goal_task else None


def _compute_final_distance(goals: GoalSet | GoalTask, transitions: Transition) -> Array:
    """Returns the mean distance from an episode's last state to its goal."""
    last_index = jnp.maximum(transitions.valid.sum(0) - 1, 0)
    distances = goals.compute_distance(transitions.next_obs, transitions.episode_extras["goal"][0])
    return jnp.take_along_axis(distances, last_index[None], axis=0).mean()
