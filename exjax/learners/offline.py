"""Offline learners with no pre-trained policy: behavior cloning and IQL."""

from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
from flax import struct

from exjax.diffusion.denoising import compute_diffusion_bc_loss, condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.learners.base import DEFAULT_OPTIONS, InitOptions, Learner
from exjax.learners.iql import IQL, IQLState
from exjax.networks.model import Network, TrainState, mlp
from exjax.networks.score import ScoreNetConfig, create_diffusion_policy
from exjax.settings import Count, NonNegative, Positive
from exjax.types import Array, Batch, Key, Metrics

MAX_WEIGHT = 100.0


def compute_weighted_bc_loss(
    predicted: Array, action: Array, advantage: Array, inverse_temperature: float | Array
) -> Array:
    """Returns IQL's policy loss, the scalar mean min(exp(β·A), 100)·‖π(s) − a‖².

    Args:
        predicted: π(s), the mean of a Gaussian of fixed variance, [batch, action_size].
        action: The data's actions a, [batch, action_size].
        advantage: A = Q̄(s, a) − V(s), [batch].
        inverse_temperature: The scalar inverse temperature β.
    """
    chex.assert_equal_shape([predicted, action])
    chex.assert_shape(advantage, action.shape[:-1])
    weights = jnp.minimum(jnp.exp(inverse_temperature * advantage), MAX_WEIGHT)
    return jnp.mean(weights * jnp.sum((predicted - action) ** 2, -1))


class DiffusionBCState(struct.PyTreeNode):
    policy: TrainState[Network]
    action_size: int = struct.field(pytree_node=False)


class DiffusionBC(Learner):
    """A diffusion model of the data's actions."""

    net: ScoreNetConfig = ScoreNetConfig()  # The denoiser of actions.
    learning_rate: Positive = 3e-4  # Adam's learning rate.
    sampler_steps: Count = 15  # Denoiser calls per sampled action.

    uses_reward: ClassVar[bool] = False

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> DiffusionBCState:
        policy = create_diffusion_policy(self.net, key, obs_size, action_size)
        return DiffusionBCState(TrainState.create(policy), action_size)

    def act(self, state: DiffusionBCState, obs: Array, key: Key, explore: bool | Array) -> Array:
        shape = (*obs.shape[:-1], state.action_size)
        return sample_actions(
            condition_denoiser(state.policy.model, obs), key, shape, self.sampler_steps
        )

    def update(
        self, state: DiffusionBCState, batch: Batch, key: Key
    ) -> tuple[DiffusionBCState, Metrics]:
        policy, loss = state.policy.minimize_loss(
            lambda net: compute_diffusion_bc_loss(net, batch.obs, batch.action, key),
            self.learning_rate,
        )
        return state.replace(policy=policy), {"policy_loss": loss}


class AdvantageWeightedBCState(struct.PyTreeNode):
    policy: TrainState[Network]
    critics: IQLState


class AdvantageWeightedBC(Learner):
    """IQL's policy extraction: behavior cloning weighted by each action's advantage."""

    critic: IQL = IQL()  # The IQL critics.
    width: Count = 256  # Hidden width of the policy.
    learning_rate: Positive = 3e-4  # Adam's learning rate.
    inverse_temperature: NonNegative = 3.0  # β in the weights exp(β·advantage).
    #: Standardizes the advantages of each batch, so that β is independent of the values' scale.
    standardize_advantages: bool = False

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> AdvantageWeightedBCState:
        policy_key, critic_key = jax.random.split(key)
        policy = mlp(policy_key, obs_size, self.width, self.width, action_size)
        critics = self.critic.init(critic_key, obs_size, action_size)
        return AdvantageWeightedBCState(TrainState.create(policy), critics)

    def act(
        self, state: AdvantageWeightedBCState, obs: Array, key: Key, explore: bool | Array
    ) -> Array:
        return jnp.tanh(state.policy.model(obs))

    def update(
        self, state: AdvantageWeightedBCState, batch: Batch, key: Key
    ) -> tuple[AdvantageWeightedBCState, Metrics]:
        obs, action = batch.obs, batch.action
        advantage = (
            state.critics.compute_target_q(obs, action) - state.critics.value.model(obs)[:, 0]
        )
        if self.standardize_advantages:
            advantage = jax.nn.standardize(advantage, epsilon=1e-12, algorithm="stable")
        policy, loss = state.policy.minimize_loss(
            lambda net: compute_weighted_bc_loss(
                jnp.tanh(net(obs)), action, advantage, self.inverse_temperature
            ),
            self.learning_rate,
        )
        critics, metrics = self.critic.update(state.critics, batch)
        return AdvantageWeightedBCState(policy, critics), metrics | {"policy_loss": loss}
