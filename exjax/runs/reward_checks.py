"""Detects NaN and infinity from a reward function, which compiled code cannot raise for."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from exjax.agents.scripted import UniformRandomPolicy
from exjax.envs.base import Env
from exjax.training import rollout
from exjax.training.episode_metrics import count_unstable_episodes
from exjax.training.loop import LoopState
from exjax.types import Key
from exjax.utils.prng import make_key

PROBE_EPISODE_COUNT = 4


def check_first_steps(env: Env) -> None:
    """Raises `InputError` if the reward of a random action in a start state is not finite."""
    if env.reward_function is None:
        return
    policy = UniformRandomPolicy(action_size=env.spec.action_size)

    @jax.jit
    def take_first_steps(key: Key) -> Any:
        starts = rollout.start_episodes(env, policy, None, key, PROBE_EPISODE_COUNT)
        keys = jax.random.split(jax.random.fold_in(key, 1), PROBE_EPISODE_COUNT)
        return rollout.step_episodes(env, policy, None, starts, keys)

    states, transition = take_first_steps(make_key(0))
    env.release_states(states.env_state)
    rewards = np.asarray(transition.reward)[np.asarray(transition.valid)]
    env.reward_function.check_finite(rewards, "random actions in start states")


def find_training_failures(
    env: Env, states: LoopState, replica_count: int, step: int
) -> list[str | None]:
    """Returns a message for each replica in `states` that has collected a non-finite reward."""
    if env.reward_function is None or states.buffer is None:
        return [None] * replica_count
    # The sums keep a reward that a small buffer has already overwritten.
    arrays = jax.device_get(
        (
            states.buffer.steps.reward,
            states.rollout_states.total_reward,
            states.metric_accumulator.returns,
        )
    )
    message = env.reward_function.describe_nonfinite(f"by step {step}")

    def is_finite(index: int) -> bool:
        return all(np.isfinite(x[index] if replica_count > 1 else x).all() for x in arrays)

    return [None if is_finite(index) else message for index in range(replica_count)]


def find_evaluation_failure(env: Env, metrics: Mapping[str, Any]) -> str | None:
    """Returns a message if an evaluation has stable episodes and a non-finite return."""
    if env.reward_function is None or count_unstable_episodes(metrics):
        return None
    if all(np.isfinite(value) for name, value in metrics.items() if name.startswith("return")):
        return None
    return env.reward_function.describe_nonfinite("in an evaluation episode")
