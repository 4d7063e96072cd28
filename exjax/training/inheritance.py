"""Starts a fine-tuning run from the parameters and the steps of a pre-trained run."""

from typing import Any

import jax

from exjax.data.buffer import Buffer
from exjax.training.loop import LoopState

#: Folded into a seed's key. It is distinct from every iteration and from the other streams.
PRETRAINING_REPLAY_STREAM = 2**31 + 3


def inherit_state(agent: Any, state: LoopState, snapshot: Any, replay: Buffer | None) -> LoopState:
    """Returns the initial `state` with the parameters of `snapshot` and the steps of `replay`."""
    state = state.replace(agent=agent.inherit(state.agent, snapshot))
    if replay is None:
        return state
    key = jax.random.fold_in(state.key, PRETRAINING_REPLAY_STREAM)
    replay = agent.add_step_extras(state.agent, replay, key)
    return state.replace(buffer=state.buffer.replace(pretraining=replay))
