"""The offline loop: updates from a dataset, fused in one program."""

import dataclasses
from typing import Any

import jax

from exjax.agents.base import AnnotatedDataset, OfflineAgent
from exjax.data.buffer import Buffer
from exjax.envs.base import Env
from exjax.training.evaluation import EVALUATION_STREAM, Poll
from exjax.training.loop import Loop, LoopState, MetricAccumulator, run_updates
from exjax.types import Array, Key, Metrics, Spec


@dataclasses.dataclass(frozen=True)
class OfflineLoop(Loop):
    """An iteration is one update. The environment is used only for evaluation."""

    env: Env

    def __hash__(self) -> int:
        return id(self.env)  # A user's environment may not be hashable.

    def init(self, agent: OfflineAgent, key: Key, data: Any = None) -> LoopState:
        agent_key, scale_key, key = jax.random.split(key, 3)
        state = agent.fit_scale(agent.init(agent_key, self.env.spec), data, scale_key)
        unused: Any = None
        return LoopState(
            state, unused, unused, None, MetricAccumulator.create(agent, state, data, key), key
        )

    def run_chunk(
        self, agent: Any, state: LoopState, start: Array, stop: Array, data: Any, starts: None
    ) -> LoopState:
        def run_iteration(iteration: Array, state: LoopState) -> LoopState:
            return run_updates(
                agent, state, data, jax.random.fold_in(state.key, iteration), updates=1
            )

        return jax.lax.fori_loop(start, stop, run_iteration, state)

    def evaluate(
        self, agent: Any, state: Any, key: Key, episodes: int, data: Any, poll: Poll | None = None
    ) -> Metrics:
        test_metrics = agent.test(state, data, jax.random.fold_in(key, EVALUATION_STREAM + 1))
        return test_metrics | super().evaluate(agent, state, key, episodes, data, poll)

    def make_example_data(self, agent: OfflineAgent) -> AnnotatedDataset:
        spec = self.env.spec
        return jax.eval_shape(lambda a: annotate_dataset(a, Buffer.empty(spec, 64, 1), spec), agent)


def annotate_dataset(agent: OfflineAgent, buffer: Buffer, spec: Spec) -> AnnotatedDataset:
    """Returns `buffer`, from `exjax.load_dataset`, with the annotations that `agent` samples."""
    return AnnotatedDataset(
        buffer,
        jax.jit(type(agent).compute_annotations, static_argnums=2)(agent, buffer, spec),
        spec,
    )
