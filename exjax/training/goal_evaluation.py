"""Goal observations of an environment, and the accuracy of an agent's learned distance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.stats import rankdata

from exjax.agents.base import GoalReacher
from exjax.envs.base import Env
from exjax.types import Array, Key, Metrics


def sample_goals(env: Env, key: Key, repeats: int) -> Array:
    """Returns [repeats × goals, obs_size]. Random goals are resampled for each repeat."""
    assert env.goal_set is not None
    position_key, pose_key = jax.random.split(key)
    positions = jax.vmap(env.goal_set.sample_positions)(jax.random.split(position_key, repeats))
    return make_goal_observations(env, positions.reshape(-1, positions.shape[-1]), pose_key)


def make_goal_observations(env: Env, positions: Array, key: Key) -> Array:
    assert env.goal_set is not None
    env.check_machine()
    keys = jax.random.split(key, len(positions))
    return jax.vmap(env.goal_set.create_observation)(positions, keys)


def compute_distance_metrics(env: Env, agent: GoalReacher, state: Any, key: Key) -> Metrics:
    """Returns, in a maze, Spearman's correlation of learned and shortest-path cell distances."""
    if not (env.wall_map and env.wall_map.get_shortest_paths):
        return {}
    shortest_paths = env.wall_map.get_shortest_paths()
    if len(shortest_paths.positions) < 3:
        return {}
    obs = make_goal_observations(env, jnp.float32(shortest_paths.positions), key)
    pairs = np.triu_indices(len(obs), 1)
    learned_distances = agent.distance(state, obs[:, None], obs[None])[pairs]
    ranks = jnp.stack(
        [rankdata(learned_distances), scipy.stats.rankdata(shortest_paths.path_lengths[pairs])]
    )
    return {"distance_correlation": jnp.nan_to_num(jnp.corrcoef(ranks)[0, 1])}
