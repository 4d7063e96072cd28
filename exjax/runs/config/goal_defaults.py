"""The defaults that differ in an environment that samples a `desired_goal` at each reset."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from exjax.agents.base import GoalReacher, Heir, OfflineAgent
from exjax.envs.base import Env
from exjax.envs.spaces import DESIRED_GOAL
from exjax.errors import InputError
from exjax.runs.config.provenance import get_provenance

if TYPE_CHECKING:
    from exjax.runs.config.experiment import Experiment

#: A built-in config's `eval_episodes` is per goal of a goal set. Here each episode has one goal.
MIN_GOAL_EPISODE_COUNT = 20


def find_goal_defaults(
    experiment: Experiment, values: Mapping[str, Any], source_run: str | None
) -> dict[str, Any]:
    """Returns the settings to change in `values`, the config that `experiment` was built from.

    `source_run` is the run whose parameters or steps it learns from, and whose state it must keep.
    """
    agent, env = experiment.agent, experiment.env
    if isinstance(agent, GoalReacher):
        is_preset = get_provenance(values, "eval_episodes").kind == "preset"
        is_too_few = experiment.run_config.eval_episodes < MIN_GOAL_EPISODE_COUNT
        is_raised = env.goal_task and is_preset and is_too_few
        return {"eval_episodes": MIN_GOAL_EPISODE_COUNT} if is_raised else {}

    is_own_task = isinstance(agent, Heir | OfflineAgent) and not env.reward_function
    if not is_own_task or values.get("observation_keys") is not None:
        return {}
    if (keys := _list_keys_with_goal(env)) is None:
        return {}
    if source_run is None:
        return {"observation_keys": keys}
    if isinstance(agent, Heir) or agent.uses_reward:  # type: ignore[attr-defined]
        raise InputError(
            f"the reward of {experiment.config['env']} depends on {DESIRED_GOAL}, which the state "
            f"of {source_run} omits; set reward_function, or train that run with "
            f"observation_keys={','.join(keys)}, or set observation_keys to its state's entries "
            "if the goal is fixed"
        )
    return {}


def _list_keys_with_goal(env: Env) -> list[str] | None:
    """Returns the `observation_keys` of every entry, if the state omits a `desired_goal`."""
    codec = env.observation_codec
    if not (codec and codec.goal_size) or codec.get_indices(DESIRED_GOAL):
        return None
    # A dataset without an environment has only its codec.
    entry_keys = (str(entry.path[0]) for entry in codec.entries + codec.goal_entries)
    return [*getattr(env, "observation_space", dict.fromkeys(entry_keys))]
