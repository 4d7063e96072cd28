"""Runs complete episodes without learning."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from exjax.agents.base import GoalReacher, Policy, get_goal_policy
from exjax.data.buffer import Transition
from exjax.envs.base import Env
from exjax.training import episode_metrics, rollout
from exjax.training.goal_evaluation import compute_distance_metrics, sample_goals
from exjax.types import Array, Key, Metrics, PyTree
from exjax.utils.backend import is_cpu_backend
from exjax.utils.tree_utils import index_tree, make_zeros_like, reduce_any_across_vmap

#: Folded into a seed's key. Iterations are numbered below 2^31, so none of them has the same key.
EVALUATION_STREAM = 2**31
MAX_BLOCK_SIZE = 16

#: Called before each step with the number of live episodes. It returns whether to cancel them.
type Poll = Callable[[Array], Array]


def is_goal_evaluated(env: Env, agent: Policy) -> bool:
    return isinstance(agent, GoalReacher) and (env.goal_task or env.goal_set) is not None


def count_cases(env: Env, agent: Policy) -> int:
    """Returns the number of goals, or else of bodies, that an evaluation covers."""
    goals = None if env.goal_task else env.goal_set
    return goals.count if goals and is_goal_evaluated(env, agent) else env.spec.bodies


def has_task(env: Env, agent: Policy) -> bool:
    return env.has_reward or is_goal_evaluated(env, agent)


def run_episodes(
    env: Env,
    agent: Policy,
    state: Any,
    key: Key,
    episodes: int,
    explore: bool = False,
    goals: Array | None = None,
    poll: Poll | None = None,
) -> Transition:
    """Returns transitions of shape [time, episode, ...]. Those after an episode's end are invalid.

    A goal-conditioned agent is given `goals`, or else the goal that each episode's reset sampled,
    or else each goal of the environment's `goal_set` in order.
    """
    env.check_machine()
    start_key, step_key = jax.random.split(key)
    rollout_states = rollout.start_episodes(env, agent, state, start_key, episodes)
    if goals is None and env.goal_task and is_goal_evaluated(env, agent):
        goals = jax.vmap(env.goal_task.create_goal)(rollout_states.env_state, rollout_states.obs)
    elif goals is None and is_goal_evaluated(env, agent):
        goals = sample_goals(
            env, jax.random.fold_in(key, 2), -(-episodes // count_cases(env, agent))
        )
    if goals is not None:
        assert isinstance(agent, GoalReacher)
        agent = get_goal_policy(agent)
        rollout_states = rollout_states._replace(
            carry=jax.vmap(agent.init_goal_carry, (None, 0))(state, goals[:episodes])
        )

    def step_active_episodes(
        rollout_states: rollout.RolloutState, is_done: Array, keys: Key
    ) -> tuple[Any, Transition]:
        rollout_states, transition = rollout.step_episodes(
            env, agent, state, rollout_states, keys, explore, infos=True
        )
        transition = transition._replace(valid=transition.valid & ~is_done)
        if env.goal_task:
            success = jax.vmap(env.goal_task.get_success)(rollout_states.env_state)
            transition = transition._replace(
                step_extras=transition.step_extras | {"success": success}
            )
        return (rollout_states, is_done | transition.done), transition

    def step(carry: tuple[rollout.RolloutState, Array], key: Key) -> tuple[Any, Transition]:
        keys, live = jax.random.split(key, episodes), ~carry[1]
        if poll is not None:
            live &= ~poll(live.sum())
        if env.spec.terminates and is_cpu_backend() and episodes > MAX_BLOCK_SIZE:
            return _update_live_blocks(
                step_active_episodes, (*carry, keys), (carry, zero_transition), live
            )
        return jax.lax.cond(
            reduce_any_across_vmap(live),
            lambda: step_active_episodes(*carry, keys),
            lambda: (carry, zero_transition),
        )

    initial_carry = rollout_states, jnp.zeros(episodes, bool)
    zero_transition = make_zeros_like(
        jax.eval_shape(step_active_episodes, *initial_carry, jax.random.split(key, episodes))[1]
    )
    return jax.lax.scan(step, initial_carry, jax.random.split(step_key, env.spec.episode_length))[1]


def _update_live_blocks(
    function: Callable[..., PyTree], inputs: PyTree, outputs: PyTree, live: Array
) -> PyTree:
    """Writes `function(*inputs)` into `outputs`, for just the blocks of rows that cover `live`.

    On a CPU the time grows with the rows, and one long episode would keep all of them stepping.
    """
    block_size = max(size for size in range(1, MAX_BLOCK_SIZE + 1) if len(live) % size == 0)
    blocks = jnp.argsort(~live).reshape(-1, block_size)

    def update_block(index: Array, outputs: PyTree) -> PyTree:
        rows = blocks[index]
        results = function(*index_tree(inputs, rows))
        return jax.tree.map(lambda output, result: output.at[rows].set(result), outputs, results)

    return jax.lax.fori_loop(0, -(-live.sum() // block_size), update_block, outputs)


def run_evaluation_episodes(
    env: Env, agent: Policy, state: Any, key: Key, count: int, poll: Poll | None = None
) -> Transition:
    """Runs `count` episodes per body or goal, without noise. `key` fixes the initial states."""
    key = jax.random.fold_in(key, EVALUATION_STREAM)
    return run_episodes(env, agent, state, key, count * count_cases(env, agent), poll=poll)


def evaluate(
    env: Env, agent: Policy, state: Any, key: Key, count: int, poll: Poll | None = None
) -> tuple[Metrics, Transition]:
    """Returns the metrics and their transitions. Ablations and held-out bodies add metrics only."""
    transitions = run_evaluation_episodes(env, agent, state, key, count, poll)
    metrics = episode_metrics.compute_episode_metrics(env, transitions)
    if isinstance(agent, GoalReacher) and env.goal_set:
        metrics |= compute_distance_metrics(env, agent, state, key)
    elif env.held_out is not None:
        held_out_metrics, _ = evaluate(env.held_out, agent, state, key, count, poll)
        metrics["return_held_out"] = held_out_metrics["return"]
        metrics["unstable_episodes"] += held_out_metrics["unstable_episodes"]
    for component, ablated_agent in agent.get_ablations().items() if has_task(env, agent) else ():
        ablated_transitions = run_evaluation_episodes(env, ablated_agent, state, key, count, poll)
        metrics |= episode_metrics.compare_ablation(
            env, component, transitions, ablated_transitions
        )
    return metrics, transitions
