"""The interface of intrinsic rewards."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax.numpy as jnp

from exjax.data.buffer import Buffer, BufferIndex
from exjax.errors import InputError
from exjax.learners.base import CriticFactory
from exjax.networks.model import Network, TrainState
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.skills import Skills
from exjax.settings import Count, Positive, Settings, UnitInterval
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec

Scaling = Literal["none", "divide", "standardize"]


class Reward(Settings, abc.ABC):
    """An intrinsic reward: one value per row of a batch of scaled observations.

    A method without training defines only `reward`. One that minimizes a single loss derives from
    `LearnedReward`.
    """

    #: Normalization by running statistics: none, divide by the standard deviation, or also center.
    scaling: Scaling = "none"
    #: Decay rate of those statistics per batch. 0 weights all equally.
    scaling_rate: UnitInterval = 0.0
    scale: Positive = 1.0  # Multiplies the reward after `scaling`.

    #: Whether the agent ignores the reward and acts uniformly at random.
    acts_uniformly: ClassVar[bool] = False
    #: Whether TLDR passes it φ(s) in place of scaled observations.
    uses_temporal_embedding: ClassVar[bool] = False

    def init(self, key: Key, spec: Spec) -> Any:
        return {}

    @abc.abstractmethod
    def reward(self, state: Any, batch: Batch, key: Key) -> Array:
        """Returns the unscaled reward of each row, [batch]."""

    def update(self, state: Any, batch: Batch, key: Key) -> tuple[Any, Metrics]:
        """Trains on a uniformly sampled batch, before `label`. Returns the state and metrics."""
        return state, {}

    def label(self, state: Any, batch: Batch, key: Key) -> Batch:
        """Returns `batch` with unscaled rewards. Override it to add extras for the critic."""
        return batch.replace(reward=self.reward(state, batch, key))

    def novelty(self, state: Any, batch: Batch, key: Key) -> Array:
        """Returns the score of each row's state as an exploration goal, [batch]."""
        return self.reward(state, batch, key)

    def check_batch(self, size: int) -> None:
        """Raises `InputError` if the method does not support the batch size `size`."""

    def get_states(self, batch: Batch) -> Array:
        """Returns the state of each row at which a state-only reward is evaluated."""
        return batch.next_obs

    def update_and_relabel_batch(
        self, state: Any, moments: RunningStatistics, batch: Batch, update_key: Key, label_key: Key
    ) -> tuple[Any, RunningStatistics, Batch, Metrics]:
        """Returns the updated state and moments, `batch` with scaled rewards, and metrics."""
        state, metrics = self.update(state, get_uniform_batch(batch), update_key)
        batch = self.label(state, batch, label_key)
        if (shape := jnp.shape(batch.reward)) != (len(batch.obs),):
            raise InputError(
                f"{type(self).__name__}.reward returned shape {shape}; expected one value per "
                f"row, with shape ({len(batch.obs)},)"
            )
        moments, reward = self.scale_rewards(moments, batch.reward)
        metrics = metrics | {"intrinsic_reward": batch.reward.mean()}
        return state, moments, batch.replace(reward=reward), metrics

    def scale_rewards(
        self, moments: RunningStatistics, reward: Array
    ) -> tuple[RunningStatistics, Array]:
        """Updates `moments` with `reward`. Returns them and `reward` scaled by them."""
        moments = moments.update(reward, self.scaling_rate)
        if self.scaling == "standardize":
            reward = reward - moments.mean
        if self.scaling != "none":
            reward = reward / moments.deviation
        return moments, self.scale * reward

    @property
    def skills(self) -> Skills | None:
        """The skill distribution, if any. Each row's skill is then in `extras["skill"]`."""
        return None

    def compute_skill_features(self, state: Any, states: Array) -> Array:
        """Returns φ(s), [batch, skill_size]. Fitted skills regress task rewards on skill·φ(s)."""
        raise NotImplementedError

    @property
    def critic(self) -> CriticFactory | None:
        """A factory for the critic that replaces the learner's default, if any."""
        return None

    @property
    def has_diffusion_policy(self) -> bool:
        """Whether it fits a diffusion model of the agent's actions, for fine-tuning."""
        return False

    def get_diffusion_policy(self, state: Any) -> Network:
        raise NotImplementedError

    def gather(
        self, buffer: Buffer, index: BufferIndex, draw: Callable[[Key], Batch], key: Key
    ) -> dict[str, PyTree]:
        """Returns additional extras for the batch at `index`. `draw` samples a uniform batch.

        The agent scales the observations of each `Batch` among them.
        """
        return {}


class SingleStateReward(Reward):
    """A reward of one state: either `obs`, as in the methods' papers, or `next_obs`."""

    #: The state of an n-step transition that is rewarded. Its action cannot affect the first.
    reward_state: Literal["obs", "next_obs"] = "obs"

    def get_states(self, batch: Batch) -> Array:
        states = batch.obs if self.reward_state == "obs" else batch.next_obs
        return states * batch.extras["entry_weights"] if "entry_weights" in batch.extras else states


class LearnedReward(Reward):
    """A reward whose model takes one Adam step on `loss` per batch."""

    width: Count = 1024  # Hidden width of the reward model.
    learning_rate: Positive = 1e-4  # Adam's learning rate for the reward model.

    @abc.abstractmethod
    def model(self, key: Key, spec: Spec) -> Any:
        """Returns the initial model, any pytree of networks and arrays: `state.model`."""

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch, key: Key) -> Array:
        """Returns the scalar loss of `model` on `batch`."""

    def init(self, key: Key, spec: Spec) -> Any:
        return TrainState.create(self.model(key, spec))

    def update(self, state: Any, batch: Batch, key: Key) -> tuple[Any, Metrics]:
        state, loss = state.minimize_loss(
            lambda model: self.loss(model, batch, key), self.learning_rate
        )
        return state, {"reward_loss": loss}


def get_uniform_batch(batch: Batch) -> Batch:
    """Returns the uniform batch attached to a recency-weighted `batch`, or else `batch`."""
    return batch.extras.get("reference", batch)
