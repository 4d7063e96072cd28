"""A run of tldr_pixels on frames that it never saw: python benchmarks/pixel_distance.py DIR"""

import sys
from typing import Any

import jax
import numpy as np
from pixels import KEY, run_random_episodes
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from timing import print_table

import exjax
from exjax.envs.base import Env
from exjax.runs.storage.run_directory import RunDirectory
from exjax.training.goal_evaluation import sample_goals
from exjax.utils.prng import make_key


def compute_correlation(agent: Any, state: Any, env: Env, obs: jax.Array) -> float:
    """Spearman's, over all pairs, of the learned distance and that on the floor."""
    learned = jax.jit(agent.distance)(state, obs[:, None], obs[None])
    return spearmanr(learned[np.triu_indices(len(obs), 1)], pdist(env.position(obs))).statistic


def main(workdir: str) -> None:
    runs = [exjax.load(workdir, seed) for seed in RunDirectory(workdir).list_saved_seeds()]
    env, agent, rows = runs[0].env, runs[0].agent, []
    observations = run_random_episodes(env, 32).next_obs[19::20].reshape(-1, env.spec.obs_size)
    held_out = observations, sample_goals(env, KEY, 10)
    for saved in runs:
        agent_key = jax.random.split(make_key(saved.seed), 3)[0]  # As the loop begins the seed.
        states = jax.jit(agent.init, static_argnums=1)(agent_key, env.spec), saved.state
        result = [
            compute_correlation(agent, state, env, obs) for obs in held_out for state in states
        ]
        rows.append([str(saved.seed), *(f"{value:.2f}" for value in result)])
    header = ["seed", "new episodes, before", "after", "goal images, before", "after"]
    print_table("Rank correlation of learned and true distance", header, *rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
