"""Fine-tuning the diffusion policy that ExDM fitted to its own actions."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.explorer import ExplorerState
from exjax.agents.finetuning.pretraining_replay import ReplayFineTuner
from exjax.data.buffer import Buffer, BufferIndex
from exjax.errors import InputError
from exjax.learners.base import InitOptions
from exjax.learners.diffusion.base import DiffusionLearner, DiffusionLearnerState
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import ObservationPreprocessor, PreprocessorState
from exjax.preprocessing.rewards import TaskRewardNormalizer
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import Reward
from exjax.settings import RegistryField
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry
from exjax.utils.tree_utils import make_zeros_like


class DiffusionFineTunerState(struct.PyTreeNode):
    learner: DiffusionLearnerState
    inputs: PreprocessorState  # Frozen after pre-training, since the prior must not change.
    reward_moments: RunningStatistics
    obs_size: int = struct.field(pytree_node=False)


class DiffusionFineTuner(ReplayFineTuner):
    #: The RL algorithm.
    learner: Annotated[DiffusionLearner, RegistryField(registry.DIFFUSION_LEARNERS, key="agent")]
    #: The pre-training reward, which holds the diffusion policy.
    reward: Annotated[Reward, RegistryField(registry.REWARDS)]
    inputs: ObservationPreprocessor = ObservationPreprocessor()  # Preprocessing of observations.
    task_reward: TaskRewardNormalizer = TaskRewardNormalizer()  # Normalization of the task reward.
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    inherited_keys: ClassVar[tuple[str, ...]] = (
        "reward",
        "inputs",
        "networks.reward.action_denoiser",
    )
    evaluation_keys: ClassVar[tuple[str, ...]] = (
        "agent.sampler_steps",
        "agent.candidates",
        "agent.evaluation_temperature",
    )

    def check_consistency(self) -> None:
        if not self.reward.has_diffusion_policy:
            raise InputError(
                "the pre-trained run has no action score net; pre-train with reward.name=exdm and "
                "reward.action_score=true"
            )

    def init(self, key: Key, spec: Spec) -> DiffusionFineTunerState:
        learner_key, policy_key, input_key = jax.random.split(key, 3)
        policy = self.reward.get_diffusion_policy(self.reward.init(policy_key, spec))
        # The pre-trained run's config has this network under its path there.
        networks = dict(self.networks)
        inherited = {"reward": networks.pop("reward")} if "reward" in networks else {}
        pretrained = apply_overrides({"reward": {"action_denoiser": policy}}, key, inherited, {})
        options = InitOptions(diffusion_policy=pretrained["reward"]["action_denoiser"])
        learner = self.learner.init(learner_key, spec.obs_size, spec.action_size, options)
        inputs = self.inputs.init(input_key, spec)
        state = DiffusionFineTunerState(learner, inputs, self.task_reward.init(), spec.obs_size)
        return apply_overrides(state, key, networks, self.optimizers)

    def inherit(
        self, state: DiffusionFineTunerState, pretrained: ExplorerState
    ) -> DiffusionFineTunerState:
        policy = self.reward.get_diffusion_policy(pretrained.reward)
        learner = self.learner.inherit(state.learner, policy)
        return state.replace(learner=learner, inputs=pretrained.inputs)

    def begin_episode(
        self, state: DiffusionFineTunerState, buffer: Buffer | None, key: Key
    ) -> PyTree:
        """Returns zeros. The carry holds the latest state's support actions, for the buffer."""
        obs = jnp.zeros(state.obs_size)
        return make_zeros_like(jax.eval_shape(self.learner.sample_support, state.learner, obs, key))

    def act(
        self, state: DiffusionFineTunerState, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        """Returns a sample of the policy with no added noise, regardless of `explore`."""
        action_key, support_key = jax.random.split(key)
        obs = self.inputs.scale(state.inputs, obs)
        support = self.learner.sample_support(state.learner, obs, support_key)
        return self.learner.act(state.learner, obs, action_key, explore), support

    def step_extras(self, carry: PyTree) -> dict[str, PyTree]:
        return {} if carry is None else {"support": carry}

    def gather_batch(self, buffer: Buffer, index: BufferIndex) -> Batch:
        batch = buffer.get_n_step_batch(index, self.n_step, self.discount)
        if "support" not in batch.extras:
            return batch
        # An episode's latest state has no row yet, and so no support.
        next_step, _ = buffer.at(index._replace(step=index.step + self.n_step))
        has_next_support = buffer.count_remaining_steps(index) > self.n_step
        return batch.with_extras(
            next_support=next_step.extras["support"], has_next_support=has_next_support
        )

    def update(
        self, state: DiffusionFineTunerState, batch: Batch, key: Key
    ) -> tuple[DiffusionFineTunerState, Metrics]:
        batch = self.inputs.scale_batch(state.inputs, batch)
        moments, batch = self.task_reward.scale_rewards(state.reward_moments, batch)
        learner, metrics = self.learner.update(state.learner, batch, key)
        return state.replace(learner=learner, reward_moments=moments), metrics
