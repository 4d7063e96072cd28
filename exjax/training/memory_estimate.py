"""Estimates the memory that a seed needs from shapes alone, and reads the available memory."""

from typing import Any

import jax
import psutil

from exjax.agents.base import Agent
from exjax.training import cgroups, rollout
from exjax.training.evaluation import count_cases, has_task, is_goal_evaluated
from exjax.training.liveness import estimate_peak_bytes
from exjax.training.loop import Loop, LoopState
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import count_bytes

#: XLA reorders independent operations, which keeps more arrays live than the jaxpr's order does.
#: Its CPU programs allocate 0.5 to 2.3 times the estimates below.
SCHEDULING_FACTOR = 2.4
#: Bytes in an evaluation step's reward and flags, and in the arrays that score them.
STEP_SCALAR_BYTES = 16
#: The policy's activations that are live at once, in units of its widest layer.
LIVE_LAYER_COUNT = 3


def estimate_memory_bytes(
    loop: Loop, agent: Agent, shapes: LoopState, eval_episodes: int = 0
) -> int:
    """Returns the bytes for the state, a copy while it is saved or loaded, and temporaries."""
    traced = jax.make_jaxpr(loop.run_iterations)(agent, shapes, 0, 0, loop.make_example_data(agent))
    buffer_shapes = {leaf.shape for leaf in jax.tree.leaves(shapes.buffer)}
    training_bytes = estimate_peak_bytes(traced.jaxpr, buffer_shapes)
    evaluation_bytes = eval_episodes and eval_episodes * _estimate_evaluation_bytes(
        loop, agent, shapes
    )
    return 2 * count_bytes(shapes) + int(SCHEDULING_FACTOR * max(training_bytes, evaluation_bytes))


def _estimate_evaluation_bytes(loop: Loop, agent: Agent, shapes: LoopState) -> int:
    """Returns the bytes for eval_episodes=1. It traces no step, which is slow for MJX or plans."""
    env = loop.env
    if not has_task(env, agent):
        return 0

    def start_episode(agent: Agent, state: Any) -> tuple[rollout.RolloutState, Any]:
        batch = rollout.start_episodes(env, agent, state, make_key(0), 1)
        rollout_state = jax.tree.map(lambda leaf: leaf[0], batch)
        return rollout_state, agent.step_extras(rollout_state.carry)

    rollout_state, extras = jax.eval_shape(start_episode, agent, shapes.agent)
    has_goals = is_goal_evaluated(env, agent)
    # XLA keeps only the recorded fields that a score reads.
    step_bytes = STEP_SCALAR_BYTES + count_bytes((extras, rollout_state.obs if has_goals else ()))
    width = max((x.shape[-1] for x in jax.tree.leaves(shapes.agent) if x.ndim > 1), default=0)
    episode_bytes = env.spec.episode_length * step_bytes + 2 * count_bytes(rollout_state)
    episode_bytes += LIVE_LAYER_COUNT * 4 * width
    return episode_bytes * count_cases(env, agent) * (1 + len(agent.get_ablations()))


def get_available_bytes() -> int:
    """Returns the free memory per device."""
    if statistics := jax.local_devices()[0].memory_stats():
        return int(statistics["bytes_limit"] - statistics["bytes_in_use"])
    free_bytes = min([int(psutil.virtual_memory().available), *cgroups.read_free_bytes()])
    return free_bytes // jax.local_device_count()


def format_bytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
