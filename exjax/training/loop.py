"""The state, interface and update step that the online and offline loops share."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.base import Agent
from exjax.data.buffer import Buffer
from exjax.envs.base import Env
from exjax.training.evaluation import Poll, evaluate, has_task
from exjax.training.rollout import RolloutState
from exjax.types import Array, Key, Metrics, PyTree
from exjax.utils.backend import is_cpu_backend
from exjax.utils.tree_utils import count_bytes, index_tree, make_zeros_like

MAX_PRESAMPLED_BYTES = 2**24


class MetricAccumulator(NamedTuple):
    """Sums since the last log row."""

    metrics: Metrics
    counts: Metrics  # Per metric, the updates that computed it. The others report NaN.
    returns: Array
    episodes: Array
    unstable: Array

    @classmethod
    def create(cls, agent: Agent, state: Any, source: Any, key: Key) -> MetricAccumulator:
        metrics = {}
        if agent.learns:
            inputs = _sample_inputs.eval_shape(agent, source, key)
            _, metrics = _update_agent.eval_shape(agent, state, *inputs)
        counts = {name: jnp.int32(0) for name in metrics}
        return cls(make_zeros_like(metrics), counts, jnp.float32(0), jnp.int32(0), jnp.int32(0))

    def add_metrics(self, metrics: Metrics) -> MetricAccumulator:
        is_computed = {name: ~jnp.isnan(value) for name, value in metrics.items()}
        sums = {k: self.metrics[k] + jnp.where(is_computed[k], v, 0) for k, v in metrics.items()}
        return self._replace(metrics=sums, counts=jax.tree.map(jnp.add, self.counts, is_computed))


class LoopState(struct.PyTreeNode):
    """With the iteration count, all that a resume needs. Offline, the rollout fields are None."""

    agent: Any
    buffer: Buffer
    rollout_states: RolloutState
    visits: Array | None
    metric_accumulator: MetricAccumulator
    key: Key  # Never advanced: each iteration folds in its index.


class Loop(abc.ABC):
    """`data` is the offline loop's dataset, and None online."""

    env: Env
    steps_per_iteration: int = 1
    warmup_iterations: int = 0
    #: Iterations that one result of `sample_starts` serves. None if resets need no pool.
    start_pool_period: int | None = None

    @abc.abstractmethod
    def init(self, agent: Any, key: Key, data: Any = None) -> LoopState: ...

    @abc.abstractmethod
    def run_chunk(
        self, agent: Any, state: LoopState, start: Array, stop: Array, data: Any, starts: PyTree
    ) -> LoopState:
        """Runs iterations `start` to `stop` − 1, which lie within one period of `starts`."""

    def sample_starts(self, key: Key, iteration: int | Array) -> PyTree:
        """Returns the pool of start states for the period that contains `iteration`, or None."""
        return None

    def run_iterations(
        self, agent: Any, state: LoopState, start: Any, stop: Any, data: Any = None
    ) -> LoopState:
        """Runs iterations `start` to `stop` − 1. The result is the same however they are split."""
        if (period := self.start_pool_period) is None:
            return self.run_chunk(agent, state, start, stop, data, None)

        def run_period(index: Array, state: LoopState) -> LoopState:
            first, last = jnp.clip(period * jnp.array([index, index + 1]), start, stop)
            return self.run_chunk(
                agent, state, first, last, data, self.sample_starts(state.key, first)
            )

        return jax.lax.fori_loop(start // period, -(-stop // period), run_period, state)

    def evaluate(
        self, agent: Any, state: Any, key: Key, episodes: int, data: Any, poll: Poll | None = None
    ) -> Metrics:
        if not has_task(self.env, agent):
            return {}
        return evaluate(self.env, agent, state, key, episodes, poll)[0]

    def compute_log_metrics(
        self, metric_accumulator: MetricAccumulator, visits: Array | None
    ) -> Metrics:
        """Returns a log row's metrics, from NumPy or JAX arrays. An empty mean is NaN."""
        return {
            name: total / metric_accumulator.counts[name]
            for name, total in metric_accumulator.metrics.items()
        }

    def make_example_data(self, agent: Any) -> Any:
        """Returns abstract `data` of the expected structure, for shape inference."""
        return None


def run_updates(
    agent: Agent,
    state: LoopState,
    source: Any,
    key: Key,
    updates: Array | int,
    max_updates: int = 1,
) -> LoopState:
    """Applies `updates` updates on batches from `source`, which is a buffer or a dataset.

    If `updates` is at most `max_updates` > 1, an accelerator samples all batches in one pass.
    """

    def sample_inputs(index: Array) -> tuple[Any, Key]:
        return _sample_inputs(agent, source, jax.random.fold_in(key, index))

    get_inputs: Callable[[Array], Any] = sample_inputs
    if max_updates > 1 and not is_cpu_backend():
        batch_bytes = count_bytes(_sample_inputs.eval_shape(agent, source, key))
        if max_updates * batch_bytes <= MAX_PRESAMPLED_BYTES:
            get_inputs = functools.partial(
                index_tree, jax.vmap(sample_inputs)(jnp.arange(max_updates))
            )

    def update_once(
        index: Array, carry: tuple[Any, MetricAccumulator]
    ) -> tuple[Any, MetricAccumulator]:
        agent_state, metrics = _update_agent(agent, carry[0], *get_inputs(index))
        return agent_state, carry[1].add_metrics(metrics)

    agent_state, metric_accumulator = jax.lax.fori_loop(
        0, updates, update_once, (state.agent, state.metric_accumulator)
    )
    return state.replace(agent=agent_state, metric_accumulator=metric_accumulator)


# These are jitted so that Python traces them once, however many programs call them.
@jax.jit
def _sample_inputs(agent: Agent, source: Any, key: Key) -> tuple[Any, Key]:
    sample_key, update_key = jax.random.split(key)
    return agent.sample(source, sample_key), update_key


@jax.jit
def _update_agent(agent: Agent, state: Any, batch: Any, key: Key) -> tuple[Any, Metrics]:
    return agent.update(state, batch, key)
