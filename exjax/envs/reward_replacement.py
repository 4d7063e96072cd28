"""Replaces an environment's own reward with a reward function."""

import copy
import dataclasses

from exjax.envs.base import Env
from exjax.envs.return_scoring import ReturnScoring
from exjax.envs.reward_function import RewardFunction
from exjax.envs.spec_only import SpecOnlyEnv


def with_reward_function(env: Env, reward_function: RewardFunction) -> Env:
    """Returns a copy of `env` for that reward, without what describes the environment's own."""
    task = copy.copy(env)
    vars(task).update(  # Through `vars`, since it may be a frozen dataclass.
        reward_function=reward_function,
        has_reward=not isinstance(env, SpecOnlyEnv),
        return_scoring=ReturnScoring(),
        spec=dataclasses.replace(
            env.spec, has_sparse_goal_reward=False, final_reward_repeats=False
        ),
        held_out=env.held_out and with_reward_function(env.held_out, reward_function),
    )
    return task
