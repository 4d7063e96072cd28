"""Steps an agent in several environments at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from exjax.agents.base import Policy
from exjax.data.buffer import Buffer, Transition
from exjax.envs.base import Env
from exjax.training.start_pool import get_start
from exjax.types import Array, Key, PyTree
from exjax.utils.tree_utils import is_all_finite, reduce_any_across_vmap, select_tree


class RolloutState(NamedTuple):
    """One environment's state in an episode. The functions here batch it over environments."""

    env_state: PyTree
    obs: Array
    carry: PyTree
    time: Array
    total_reward: Array


def start_episodes(env: Env, agent: Policy, state: Any, key: Key, count: int) -> RolloutState:
    def start_episode(key: Key, index: Array) -> RolloutState:
        env_key, agent_key = jax.random.split(key)
        carry = agent.begin_episode(state, None, agent_key)
        return RolloutState(*env.reset_initial(env_key, index), carry, jnp.int32(0), jnp.float32(0))

    return jax.vmap(start_episode)(jax.random.split(key, count), jnp.arange(count))


def step_episodes(
    env: Env,
    agent: Policy,
    state: Any,
    rollout_states: RolloutState,
    keys: Key,
    explore: bool = True,
    uniform: bool | Array = False,
    infos: bool = False,
) -> tuple[RolloutState, Transition]:
    """Takes one step without resetting. If `uniform`, a random action replaces the agent's."""

    def step_episode(rollout_state: RolloutState, key: Key) -> tuple[RolloutState, Transition]:
        agent_key, uniform_key = jax.random.split(key)
        action, carry = agent.act(state, rollout_state.carry, rollout_state.obs, agent_key, explore)
        action = jnp.where(
            uniform, jax.random.uniform(uniform_key, action.shape, minval=-1), action
        )
        env_state, outcome = env.step(rollout_state.env_state, action)
        valid = is_all_finite((rollout_state.obs, action, outcome))
        if env.reward_function:  # After `valid`: its NaN is an error, not an unstable step.
            reward = env.reward_function(rollout_state.obs, action, outcome.obs)
            outcome = outcome._replace(reward=reward)
        truncated = outcome.truncated | (rollout_state.time + 1 >= env.spec.episode_length)
        transition = Transition(
            obs=rollout_state.obs,
            action=action,
            reward=outcome.reward,
            next_obs=outcome.obs,
            terminated=outcome.terminated,
            done=outcome.terminated | truncated | ~valid,
            valid=valid,
            step_extras=get_step_extras(env, agent, carry, rollout_state.env_state, infos),
            episode_extras=agent.episode_extras(carry),
        )
        total_reward = rollout_state.total_reward + jnp.where(valid, outcome.reward, 0.0)
        return RolloutState(
            env_state, outcome.obs, carry, rollout_state.time + 1, total_reward
        ), transition

    return jax.vmap(step_episode)(rollout_states, keys)


def get_step_extras(
    env: Env, agent: Policy, carry: PyTree, env_state: PyTree, infos: bool
) -> dict[str, PyTree]:
    """Returns the values stored with a step besides the observation, action and reward."""
    return (
        agent.step_extras(carry) | env.extras(env_state) | (env.infos(env_state) if infos else {})
    )


def reset_episodes(
    env: Env,
    agent: Policy,
    state: Any,
    buffer: Buffer,
    rollout_states: RolloutState,
    done: Array,
    key: Key,
    starts: PyTree = None,
) -> RolloutState:
    """Starts new episodes where `done` is true, from the pool `starts` if it is not None.

    Most steps end no episode, and then the computation is skipped.
    """

    def reset_episode(
        rollout_state: RolloutState, done: Array, key: Key, pool: PyTree, episode_index: Array
    ) -> RolloutState:
        env_key, agent_key = jax.random.split(key)
        current = rollout_state.env_state, rollout_state.obs
        if pool is None:
            current = env.reset_if(done, *current, env_key)
        else:
            current = select_tree(done, get_start(pool, episode_index), current)
        initial_values = agent.begin_episode(state, buffer, agent_key), jnp.int32(0), jnp.float32(0)
        return RolloutState(
            *current,
            *select_tree(
                done,
                initial_values,
                (rollout_state.carry, rollout_state.time, rollout_state.total_reward),
            ),
        )

    def reset_done_episodes() -> RolloutState:
        keys = jax.random.split(key, len(done))
        return jax.vmap(reset_episode)(rollout_states, done, keys, starts, buffer.episode_count)

    return jax.lax.cond(reduce_any_across_vmap(done), reset_done_episodes, lambda: rollout_states)
