"""The exploring agent: an off-policy learner that maximizes an intrinsic reward."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.base import Agent, BatchSize, Recency
from exjax.data.buffer import Buffer, BufferIndex
from exjax.data.restart_windows import redirect_to_start
from exjax.errors import InputError
from exjax.learners.base import CriticFactory, InitOptions, Learner
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.entry_speeds import (
    compute_entry_weights,
    compute_relative_speed,
    compute_time_scale,
)
from exjax.preprocessing.observations import ObservationPreprocessor, PreprocessorState
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import Reward, get_uniform_batch
from exjax.rewards.skills import Skills
from exjax.settings import Count, Discount, RegistryField, UnitInterval
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry
from exjax.utils.prng import make_key


class SkillConditionedPolicy(NamedTuple):
    """A learner whose input is the observation's features, followed by any skill."""

    learner: Learner
    inputs: ObservationPreprocessor
    skills: Skills | None

    def init(
        self, key: Key, inputs: PreprocessorState, spec: Spec, critic: CriticFactory | None
    ) -> Any:
        """Returns the learner's initial state."""
        input_size = len(self.inputs.compute_features(inputs, jnp.zeros(spec.obs_size)))
        input_size += self.skills.size if self.skills else 0
        return self.learner.init(key, input_size, spec.action_size, InitOptions(critic))

    def create_carry(self, key: Key) -> PyTree:
        return self.skills.init_carry(key) if self.skills else {}

    def get_extras(self, carry: PyTree) -> dict[str, PyTree]:
        return {"skill": carry.skill} if self.skills else {}

    def act(
        self,
        state: Any,
        inputs: PreprocessorState,
        carry: PyTree,
        obs: Array,
        key: Key,
        explore: bool,
    ) -> Array:
        """Returns the learner's action under the skill in `carry`."""
        features = self._build_input(inputs, self.inputs.scale(inputs, obs), self.get_extras(carry))
        return self.learner.act(state, features, key, explore)

    def gather_windows(
        self,
        buffer: Buffer,
        index: BufferIndex,
        n_step: int,
        discount: float | Array,
        max_length: Array | None = None,
    ) -> Batch:
        """Returns the n-step windows at `index`, truncated where the skill is resampled."""
        return buffer.get_n_step_batch(
            index, n_step, discount, self.skills.period if self.skills else None, max_length
        )

    def update(
        self, state: Any, inputs: PreprocessorState, scaled: Batch, key: Key
    ) -> tuple[Any, Metrics]:
        """Updates the learner on a batch of scaled observations."""
        obs, next_obs = (
            self._build_input(inputs, x, scaled.extras) for x in (scaled.obs, scaled.next_obs)
        )
        return self.learner.update(state, scaled.replace(obs=obs, next_obs=next_obs), key)

    def _build_input(
        self, inputs: PreprocessorState, scaled: Array, extras: dict[str, PyTree]
    ) -> Array:
        features = self.inputs.compute_features(inputs, scaled)
        return jnp.concatenate([features, extras["skill"]], -1) if self.skills else features


class ExplorerState(struct.PyTreeNode):
    learner: Any
    reward: Any
    inputs: PreprocessorState
    reward_moments: RunningStatistics
    action_size: int = struct.field(pytree_node=False)


class HeldNoiseCarry(NamedTuple):
    """The explorer's carry if `max_time_scale` is above 1."""

    policy: PyTree
    noise_seed: Array


class Explorer(Agent):
    """Trains on one intrinsic reward per n-step window, as in URLB."""

    batch_size: BatchSize = 1024  # Transitions per update.
    n_step: Count = 3  # The number of steps in a TD target.
    discount: Discount = 0.99  # The discount per environment step.
    recency: Recency = 1.0  # Above 1, replay samples mostly recent steps.
    finished_only: bool = True  # Whether replay samples only from finished episodes.
    #: The value after a terminal state: zero, or that of the episode's first state. With "restart",
    #: a constant added to the reward makes termination neither more nor less attractive.
    terminal_value: Literal["zero", "restart"] = "zero"
    #: The largest time scale k, which is measured: the slower the observations change, the larger.
    #: Windows have k·`n_step` steps, `discount` applies per k steps, and action noise is held.
    max_time_scale: Count = 1
    #: Whether a reward of one state weights the entries that change slowly, such as positions.
    slow_novelty: bool = False
    #: With `slow_novelty`, the relative weight of fast entries.
    fast_novelty_weight: UnitInterval = 0.1
    learner: Annotated[Learner, RegistryField(registry.LEARNERS, key="agent")]  # The RL algorithm.
    reward: Annotated[Reward, RegistryField(registry.REWARDS)]  # The intrinsic reward.
    inputs: ObservationPreprocessor = ObservationPreprocessor()  # Preprocessing of observations.
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    def check_consistency(self) -> None:
        self.reward.check_batch(self.batch_size)
        if self.slow_novelty and not self.inputs.favour_slow:
            raise InputError("slow_novelty=True needs inputs.favour_slow=True")
        if self.max_time_scale > 1 and not self.inputs.favour_slow:
            raise InputError(f"max_time_scale={self.max_time_scale} needs inputs.favour_slow=True")

    def init(self, key: Key, spec: Spec) -> ExplorerState:
        learner_key, reward_key, input_key = jax.random.split(key, 3)
        inputs = self.inputs.init(input_key, spec)
        state = ExplorerState(
            learner=self.policy.init(learner_key, inputs, spec, self.reward.critic),
            reward=self.reward.init(reward_key, spec),
            inputs=inputs,
            reward_moments=RunningStatistics.create(),
            action_size=spec.action_size,
        )
        return apply_overrides(state, key, self.networks, self.optimizers)

    @property
    def policy(self) -> SkillConditionedPolicy:
        return SkillConditionedPolicy(self.learner, self.inputs, self.reward.skills)

    def begin_episode(self, state: ExplorerState, buffer: Buffer | None, key: Key) -> PyTree:
        if self.max_time_scale == 1:
            return self.policy.create_carry(key)
        policy_key, noise_key = jax.random.split(key)
        return HeldNoiseCarry(self.policy.create_carry(policy_key), jax.random.bits(noise_key))

    def step_extras(self, carry: PyTree) -> dict[str, PyTree]:
        return self.policy.get_extras(carry if self.max_time_scale == 1 else carry.policy)

    def act(
        self, state: ExplorerState, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        if self.reward.acts_uniformly:
            return jax.random.uniform(key, (state.action_size,), minval=-1), carry
        policy_carry = carry if self.max_time_scale == 1 else carry.policy
        if self.reward.skills:
            key, skill_key = jax.random.split(key)
            policy_carry = self.reward.skills.update_carry(policy_carry, skill_key)
        if self.max_time_scale == 1:
            carry = policy_carry
        else:
            # Every learner derives its noise from the key, so a repeated key repeats the noise.
            resample_key, seed_key = jax.random.split(key)
            time_scale = compute_time_scale(state.inputs.relative_speed, self.max_time_scale)
            hold_steps = 1 + self.n_step * (time_scale - 1)
            should_resample = jax.random.bernoulli(resample_key, 1 / hold_steps)
            seed = jnp.where(should_resample, jax.random.bits(seed_key), carry.noise_seed)
            carry, key = HeldNoiseCarry(policy_carry, seed), make_key(seed)
        return self.policy.act(state.learner, state.inputs, policy_carry, obs, key, explore), carry

    def sample(self, buffer: Buffer, key: Key) -> Batch:
        """Returns a batch. With `recency` above 1, it has a uniform one to train the reward."""
        key, reference_key = jax.random.split(key)
        extras, time_scale = {}, None
        if self.max_time_scale > 1:
            key, step_key = jax.random.split(key)
            steps = buffer.get_n_step_batch(buffer.draw(step_key, self.batch_size), 1, 1.0)
            speed = compute_relative_speed((steps.next_obs - steps.obs).var(0), steps.obs.var(0))
            time_scale = compute_time_scale(speed, self.max_time_scale)
            extras["single_steps"] = steps
        batch = self._sample_batch(buffer, key, self.recency, time_scale).with_extras(**extras)
        if self.recency == 1:
            return batch
        reference = self._sample_batch(buffer, reference_key, 1.0, time_scale)
        return batch.with_extras(reference=reference)

    def update(self, state: ExplorerState, batch: Batch, key: Key) -> tuple[ExplorerState, Metrics]:
        fit_key, reward_key, learner_key = jax.random.split(key, 3)
        statistics_batch = batch.extras.get("single_steps", get_uniform_batch(batch))
        inputs = self.inputs.update(state.inputs, statistics_batch)
        scaled = self._scale_batch(inputs, batch)
        reward, moments, relabeled, metrics = self.reward.update_and_relabel_batch(
            state.reward, state.reward_moments, scaled, fit_key, reward_key
        )
        state = state.replace(inputs=inputs, reward=reward, reward_moments=moments)
        if self.terminal_value == "restart":
            bootstrap = scaled.extras["bootstrap"]
            relabeled = relabeled.replace(next_obs=bootstrap.next_obs, discount=bootstrap.discount)
        learner, learner_metrics = self.policy.update(state.learner, inputs, relabeled, learner_key)
        return state.replace(learner=learner), metrics | learner_metrics

    @property
    def learns(self) -> bool:
        return not self.reward.acts_uniformly

    def compute_heatmap_values(
        self, state: ExplorerState, batch: Batch, key: Key
    ) -> dict[str, tuple[Array, Array]]:
        if not self.learns:
            return {}
        batch = get_uniform_batch(batch)
        scaled = self._scale_batch(state.inputs, batch)
        reward = self.reward.reward(state.reward, scaled, key)
        return {"intrinsic_reward": (self.reward.get_states(batch), reward)}

    def _scale_batch(self, inputs: PreprocessorState, batch: Batch) -> Batch:
        """Scales `batch`. With `slow_novelty`, adds `entry_weights` to it and its uniform batch."""
        scaled = self.inputs.scale_batch(inputs, batch)
        if not self.slow_novelty:
            return scaled
        weights = compute_entry_weights(inputs.relative_speed, self.fast_novelty_weight)
        if reference := scaled.extras.get("reference"):
            scaled = scaled.with_extras(reference=reference.with_extras(entry_weights=weights))
        return scaled.with_extras(entry_weights=weights)

    def _sample_batch(
        self, buffer: Buffer, key: Key, recency: float, time_scale: Array | None
    ) -> Batch:
        """Returns n-step windows, with the extras from `reward.gather`."""
        n_step = self.n_step * self.max_time_scale
        discount: float | Array = self.discount
        max_length = None
        if time_scale is not None:
            discount = self.discount ** (1 / time_scale)
            max_length = jnp.round(self.n_step * time_scale).astype(int)

        def gather_windows(index: BufferIndex) -> Batch:
            return self.policy.gather_windows(buffer, index, n_step, discount, max_length)

        def sample_uniform_batch(key: Key) -> Batch:
            return gather_windows(buffer.draw(key, self.batch_size, self.finished_only))

        index = buffer.draw(key, self.batch_size, self.finished_only, recency)
        extras = self.reward.gather(buffer, index, sample_uniform_batch, jax.random.fold_in(key, 1))
        windows = gather_windows(index)
        if self.terminal_value == "restart":
            extras = extras | {"bootstrap": redirect_to_start(buffer, index, windows, discount)}
        return windows.with_extras(**extras)
