"""A policy learned from a dataset, with no planning."""

import functools
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.base import AnnotatedDataset, OfflineAgent
from exjax.data.buffer import Buffer
from exjax.data.trajectory_sampling import gather_td_batch
from exjax.learners.base import Learner
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import DatasetPreprocessor, PreprocessorState
from exjax.preprocessing.rewards import TaskRewardNormalizer
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.settings import Count, Discount, RegistryField
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry


class OfflinePolicyState(struct.PyTreeNode):
    learner: Any
    inputs: PreprocessorState
    reward_moments: RunningStatistics


class OfflinePolicy(OfflineAgent):
    #: The RL algorithm.
    learner: Annotated[Learner, RegistryField(registry.OFFLINE_LEARNERS, key="agent")]
    inputs: DatasetPreprocessor = DatasetPreprocessor()  # Preprocessing of observations.
    task_reward: TaskRewardNormalizer = TaskRewardNormalizer()  # Normalization of the task reward.
    #: Divides rewards by their scale in the dataset before `task_reward`, so any units are valid.
    rescale_rewards: bool = False
    batch_size: Count = 256  # Transitions per update.
    n_step: Count = 1  # The number of steps in a TD target.
    discount: Discount = 0.99  # The discount per environment step.
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    evaluation_keys: ClassVar[tuple[str, ...]] = ("agent.sampler_steps", "agent.candidates")

    @property
    def uses_reward(self) -> bool:
        return self.learner.uses_reward

    def compute_annotations(self, buffer: Buffer, spec: Spec) -> Array | None:
        """With `rescale_rewards`, returns their deviation, or their magnitude if constant."""
        if not self.rescale_rewards:
            return None
        moments = RunningStatistics.create().update(buffer.steps.reward[0])
        scale = jnp.where(moments.is_constant, jnp.abs(moments.mean), jnp.sqrt(moments.variance))
        return jnp.where(scale > 0, scale, 1.0)

    def init(self, key: Key, spec: Spec) -> OfflinePolicyState:
        input_key, learner_key = jax.random.split(key)
        inputs = self.inputs.init(input_key, spec)
        size = len(self.inputs.prepared(inputs, jnp.zeros(spec.obs_size)))
        learner = self.learner.init(learner_key, size, spec.action_size)
        state = OfflinePolicyState(learner, inputs, self.task_reward.init())
        return apply_overrides(state, key, self.networks, self.optimizers)

    def fit_scale(
        self, state: OfflinePolicyState, data: AnnotatedDataset, key: Key
    ) -> OfflinePolicyState:
        return state.replace(inputs=self.inputs.fitted(state.inputs, data.buffer))

    def act(
        self, state: OfflinePolicyState, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        features = self.inputs.prepared(state.inputs, obs)
        return self.learner.act(state.learner, features, key, explore), carry

    def sample(self, buffer: AnnotatedDataset, key: Key) -> Batch:  # type: ignore[override]
        index = buffer.buffer.draw(key, self.batch_size)
        batch = gather_td_batch(buffer.buffer, index, self.n_step, self.discount)
        if self.rescale_rewards:
            return batch.replace(reward=batch.reward / buffer.annotations)
        return batch

    def update(
        self, state: OfflinePolicyState, batch: Batch, key: Key
    ) -> tuple[OfflinePolicyState, Metrics]:
        batch = batch.map_observations(functools.partial(self.inputs.prepared, state.inputs))
        moments, batch = self.task_reward.scale_rewards(state.reward_moments, batch)
        learner, metrics = self.learner.update(state.learner, batch, key)
        return state.replace(learner=learner, reward_moments=moments), metrics
