"""Gaussian fine-tuning: the pre-trained learner continues on the task reward alone."""

from typing import Annotated, Any, ClassVar

import jax
from flax import struct

from exjax.agents.explorer import ExplorerState, SkillConditionedPolicy
from exjax.agents.finetuning.pretraining_replay import ReplayFineTuner
from exjax.agents.finetuning.skill_selection import SkillSelectionState
from exjax.data.buffer import Buffer, BufferIndex
from exjax.learners.base import CriticPart, Learner, select_if_exploring
from exjax.networks.model import remove_optimizer_state
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import ObservationPreprocessor, PreprocessorState
from exjax.preprocessing.rewards import TaskRewardNormalizer
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import Reward
from exjax.settings import RegistryField
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry


class FineTunerState(struct.PyTreeNode):
    learner: Any
    inputs: PreprocessorState
    reward_moments: RunningStatistics
    skill: SkillSelectionState | None
    reward: Any  # The pre-trained reward's state, if `fits_skill`.


class FineTuner(ReplayFineTuner):
    """Trains a learner on the task reward, optionally from a pre-trained run."""

    learner: Annotated[Learner, RegistryField(registry.LEARNERS, key="agent")]  # The RL algorithm.
    #: The pre-training method, which defines the skills and the critic's architecture.
    reward: Annotated[Reward, RegistryField(registry.REWARDS)]
    inputs: ObservationPreprocessor = ObservationPreprocessor()  # Preprocessing of observations.
    inherit_critic: CriticPart = "trunk"  # The part of the pre-trained critic that is copied.
    task_reward: TaskRewardNormalizer = TaskRewardNormalizer()  # Normalization of the task reward.
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace built-in ones, by path.

    inherited_keys: ClassVar[tuple[str, ...]] = (
        "reward",
        "inputs",
        "agent.name",
        "agent.actor_width",
        "agent.actor_activation",
        "agent.critic_width",
        "agent.critic_heads",
        "agent.critic_norm",
        "agent.critic_blocks",
        *("networks.actor", "networks.critic", "networks.reward"),
    )

    def init(self, key: Key, spec: Spec) -> FineTunerState:
        learner_key, reward_key, input_key, skill_key = jax.random.split(key, 4)
        inputs, skills = self.inputs.init(input_key, spec), self.reward.skills
        reward = self.reward.init(reward_key, spec) if self.fits_skill else None
        state = FineTunerState(
            learner=self.policy.init(learner_key, inputs, spec, self.reward.critic),
            inputs=inputs,
            reward_moments=self.task_reward.init(),
            skill=SkillSelectionState.create(skills, skill_key) if skills else None,
            reward=remove_optimizer_state(reward),
        )
        networks = {k: v for k, v in self.networks.items() if k != "reward" or self.fits_skill}
        return apply_overrides(state, key, networks, self.optimizers)

    def inherit(self, state: FineTunerState, pretrained: ExplorerState) -> FineTunerState:
        return state.replace(
            learner=self.learner.inherit(state.learner, pretrained.learner, self.inherit_critic),
            inputs=pretrained.inputs,
            reward=remove_optimizer_state(pretrained.reward) if self.fits_skill else None,
        )

    @property
    def policy(self) -> SkillConditionedPolicy:
        return SkillConditionedPolicy(self.learner, self.inputs, self.reward.skills)

    def begin_episode(self, state: FineTunerState, buffer: Buffer | None, key: Key) -> PyTree:
        return self.policy.create_carry(key)

    def step_extras(self, carry: PyTree) -> dict[str, PyTree]:
        return self.policy.get_extras(carry)

    def act(
        self, state: FineTunerState, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        if self.reward.skills and state.skill:
            key, skill_key = jax.random.split(key)
            carry = select_if_exploring(
                explore, self.reward.skills.update_carry(carry, skill_key), carry
            )
            carry = state.skill.apply_skill(carry)
        return self.policy.act(state.learner, state.inputs, carry, obs, key, explore), carry

    def gather_batch(self, buffer: Buffer, index: BufferIndex) -> Batch:
        return self.policy.gather_windows(buffer, index, self.n_step, self.discount)

    def update(
        self, state: FineTunerState, batch: Batch, key: Key
    ) -> tuple[FineTunerState, Metrics]:
        inputs, skill = self.inputs.update(state.inputs, batch), state.skill
        batch = self.inputs.scale_batch(inputs, batch)
        if skill and self.fits_skill:
            skill = skill.fit_skill(
                self.reward.compute_skill_features(state.reward, batch.obs), batch.reward
            )

        moments, batch = self.task_reward.scale_rewards(state.reward_moments, batch)
        learner, metrics = self.policy.update(state.learner, inputs, batch, key)
        return FineTunerState(learner, inputs, moments, skill, state.reward), metrics

    @property
    def fits_skill(self) -> bool:
        """Whether the skill is fitted to the task, which needs the pre-trained reward's state."""
        return self.reward.skills is not None and self.reward.skills.on_task == "fitted"
