"""The loop's functions, compiled for a group of replicas: seeds, or configs of a sweep."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from exjax.agents.base import Agent
from exjax.training.compiler_options import get_compiler_options
from exjax.training.inheritance import inherit_state
from exjax.training.loop import Loop, LoopState
from exjax.training.monitor import check_monitor
from exjax.training.replica_layout import select_layout
from exjax.types import Array, Key, Metrics
from exjax.utils.backend import set_matmul_precision
from exjax.utils.prng import make_key
from exjax.utils.tree_utils import is_all_finite


class PerDeviceJit:
    """Compiles a function for each device. Compilations are serialized, so they share the cache."""

    def __init__(
        self, function: Callable[..., Any], precision: str, runs_once: bool = False, **options: Any
    ) -> None:
        options["compiler_options"] = get_compiler_options(runs_once)
        self._function, self._precision = jax.jit(function, **options), precision
        self._lock = threading.Lock()
        self._executables: dict[Any, Any] = {}

    def __call__(self, device: Any, *arguments: Any) -> Any:
        leaves, treedef = jax.tree.flatten(arguments)
        key = device, treedef, *map(np.shape, leaves)
        with jax.default_device(device):
            if key not in self._executables:
                with self._lock:
                    if key not in self._executables:
                        self._executables[key] = self.lower(*arguments).compile()
            return self._executables[key](*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        with set_matmul_precision(self._precision):
            return self._function.lower(*arguments)


class CompiledLoop:
    """Replicas share a program if their agents differ only in float settings."""

    def __init__(self, loop: Loop, replica_count: int, eval_episodes: int, precision: str) -> None:
        self.layout = layout = select_layout(replica_count)
        create_jit = functools.partial(PerDeviceJit, precision=precision)

        def run_chunk(agent: Agent, state: LoopState, *arguments: Any) -> tuple[LoopState, Array]:
            state = loop.run_chunk(agent, state, *arguments)
            return state, is_all_finite((state.agent, state.metric_accumulator.metrics))

        def evaluate_replica(
            agent: Agent, state: Any, key: Key, data: Any, monitor_id: Array
        ) -> Metrics:
            poll = functools.partial(check_monitor, monitor_id)
            return loop.evaluate(agent, state, key, eval_episodes, data, poll)

        #: (device, agent, seed, data) -> one replica's state.
        self.init = create_jit(
            lambda agent, seed, data: loop.init(agent, make_key(seed), data), runs_once=True
        )
        #: (device, agent, initial state, snapshot, pre-training steps) -> one replica's state.
        self.inherit = create_jit(inherit_state, runs_once=True)
        #: (device, keys, iteration) -> each replica's pool of start states.
        self.sample_starts = create_jit(layout.map_function(loop.sample_starts, (0, None)))
        #: (device, agents, states, start, stop, data, pools) -> (states, whether each is finite).
        in_axes = 0, 0, None, None, None, 0
        self.advance = create_jit(layout.map_function(run_chunk, in_axes), donate_argnums=1)
        #: (device, agents, agents' states, keys, data, monitor id) -> scores.
        self.evaluate = create_jit(layout.map_function(evaluate_replica, (0, 0, 0, None, None)))


@functools.lru_cache(maxsize=32)
def get_compiled_loop(
    loop: Loop, agent_treedef: Any, replica_count: int, eval_episodes: int, precision: str
) -> CompiledLoop:
    """Returns the cached compiled loop.

    `agent_treedef` is only part of the cache key, so that each agent type is evicted separately.
    """
    return CompiledLoop(loop, replica_count, eval_episodes, precision)
