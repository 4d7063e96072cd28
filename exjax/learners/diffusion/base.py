"""The base of the diffusion policy learners: IQL's critics, and action sampling."""

import abc
import functools
from typing import Any, ClassVar

import jax
from flax import struct

from exjax.diffusion.denoising import condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.errors import InputError
from exjax.learners.base import (
    DEFAULT_OPTIONS,
    CriticPart,
    InitOptions,
    Learner,
    check_same_module,
    select_if_exploring,
)
from exjax.learners.iql import IQL, IQLState
from exjax.networks.model import Network, TrainState, init_metrics, update_periodically
from exjax.networks.score import ScoreNetConfig, create_diffusion_policy
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Metrics


class DiffusionLearnerState(struct.PyTreeNode):
    policy: TrainState[Network]  # (a_t, t, obs) -> ε
    critics: IQLState
    guide: Any  # Additional state of a subclass, or None.
    policy_metrics: Metrics  # From the latest policy update.
    action_size: int = struct.field(pytree_node=False)


class DiffusionLearner(Learner):
    """Alternates critic and policy updates. A subclass defines `update_policy`."""

    critic: IQL = IQL()  # The IQL critics.
    learning_rate: Positive = 1e-4  # Adam's learning rate for the policy.
    sampler_steps: Count = 15  # Denoiser calls per sampled action.
    policy_every: Count = 1  # Critic updates per policy update.
    #: Scales the sampler's initial noise in evaluation. 1 samples the policy, and 0 gives its
    #: central action, as a Gaussian policy's mean is.
    evaluation_temperature: NonNegative = 1.0

    policy_metric_names: ClassVar[tuple[str, ...]] = ("policy_loss",)

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> DiffusionLearnerState:
        if (policy := options.diffusion_policy) is None:
            policy_key, key = jax.random.split(key)
            policy = self.create_policy(policy_key, obs_size, action_size)
        critics = self.critic.init(key, obs_size, action_size)
        metrics = init_metrics(*self.policy_metric_names)
        return DiffusionLearnerState(TrainState.create(policy), critics, None, metrics, action_size)

    def create_policy(self, key: Key, obs_size: int, action_size: int) -> Network:
        """Returns a new policy, for when the agent has no pre-trained one."""
        raise InputError(
            f"{type(self).__name__} needs a pre-trained policy; use finetune_diffusion"
        )

    def inherit(
        self, state: DiffusionLearnerState, pretrained: Network, critic: CriticPart = "none"
    ) -> DiffusionLearnerState:
        """`pretrained` is the policy alone, since pre-training fits no critic for it."""
        check_same_module("policy", state.policy.model, pretrained)
        return state.replace(policy=state.policy.reset_model(pretrained))

    def act(
        self, state: DiffusionLearnerState, obs: Array, key: Key, explore: bool | Array
    ) -> Array:
        shape = (*obs.shape[:-1], state.action_size)
        temperature = select_if_exploring(explore, 1.0, self.evaluation_temperature)
        denoiser = condition_denoiser(state.policy.model, obs)
        return sample_actions(denoiser, key, shape, self.sampler_steps, temperature=temperature)

    def sample_support(self, state: DiffusionLearnerState, obs: Array, key: Key) -> Array | None:
        """Returns the actions to store with `obs`, if any. Batches include them as extras."""
        return None

    def update(
        self, state: DiffusionLearnerState, batch: Batch, key: Key
    ) -> tuple[DiffusionLearnerState, Metrics]:
        update_count = state.critics.q.steps
        critics, metrics = self.fit_critics(state.critics, batch)
        state = state.replace(critics=critics)
        update_policy = functools.partial(self.update_policy, batch=batch, key=key)
        state, policy_metrics = update_periodically(
            self.policy_every, update_count, update_policy, state, state.policy_metrics
        )
        return state.replace(policy_metrics=policy_metrics), metrics | policy_metrics

    def fit_critics(self, critics: IQLState, batch: Batch) -> tuple[IQLState, Metrics]:
        return self.critic.update(critics, batch)

    @abc.abstractmethod
    def update_policy(
        self, state: DiffusionLearnerState, batch: Batch, key: Key
    ) -> tuple[DiffusionLearnerState, Metrics]:
        """Returns the state after one policy update, and the metrics in `policy_metric_names`."""


class SingleLossDiffusionLearner(DiffusionLearner):
    """A learner whose policy update is one gradient step on `loss`."""

    net: ScoreNetConfig = ScoreNetConfig()  # The policy's network, if none is pre-trained.

    def create_policy(self, key: Key, obs_size: int, action_size: int) -> Network:
        return create_diffusion_policy(self.net, key, obs_size, action_size)

    @abc.abstractmethod
    def loss(self, policy: Network, critics: IQLState, batch: Batch, key: Key) -> Array: ...

    def update_policy(
        self, state: DiffusionLearnerState, batch: Batch, key: Key
    ) -> tuple[DiffusionLearnerState, Metrics]:
        policy, loss = state.policy.minimize_loss(
            lambda policy: self.loss(policy, state.critics, batch, key), self.learning_rate
        )
        return state.replace(policy=policy), {"policy_loss": loss}
