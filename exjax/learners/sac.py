"""SAC (Haarnoja et al., 2018): a squashed Gaussian policy with a learned temperature."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from exjax.learners.base import (
    DEFAULT_OPTIONS,
    CriticPart,
    InitOptions,
    Learner,
    check_same_module,
    copy_critic_parameters,
    select_critic,
    select_if_exploring,
)
from exjax.learners.ddpg import compute_critic_loss, get_critic_inputs, td_target
from exjax.networks.cnn import PixelEncoderSpec, add_pixel_encoder
from exjax.networks.layers import MLP, Activation, apply_dense, apply_layer_norm
from exjax.networks.model import (
    EMATrainState,
    Network,
    OptimizerName,
    TrainState,
    compute_polyak_average,
    init_metrics,
    update_periodically,
)
from exjax.settings import Count, NonNegativeInt, Positive, Rate
from exjax.types import Array, Batch, Key, Metrics

LOG_STD_RANGE = (math.log(1e-6), 2.0)


def sample_squashed_gaussian(outputs: Array, noise: Array) -> tuple[Array, Array]:
    """Samples a = tanh(μ + σ·noise) and log π(a) = log N(noise) − Σ log σ − Σ log(1 − a²).

    Args:
        outputs: The actor's outputs [μ, log σ], [..., 2·action_size].
        noise: Standard normal, [..., action_size].

    Returns:
        a, of shape [..., action_size], and log π(a), of shape [...].
    """
    mean, log_std = jnp.split(outputs, 2, axis=-1)
    chex.assert_equal_shape([mean, noise])
    log_std = jnp.clip(log_std, *LOG_STD_RANGE)
    action = jnp.tanh(mean + jnp.exp(log_std) * noise)
    log_normal = -(noise**2) / 2 - log_std - math.log(2 * math.pi) / 2
    return action, jnp.sum(log_normal - jnp.log(1 - action**2 + 1e-6), -1)


def compute_sac_target(
    reward: Array, discount: Array, next_q: Array, next_log_prob: Array, temperature: float | Array
) -> Array:
    """Returns y = r + γⁿ·(min_j Q̄_j(s', a') − α·log π(a' | s')), of shape [batch].

    Args:
        reward: The discounted n-step reward r, [batch].
        discount: γⁿ, or 0 after termination, [batch].
        next_q: The target critic's values Q̄_j(s', a'), [heads, batch].
        next_log_prob: log π(a' | s'), [batch].
        temperature: The scalar α.
    """
    chex.assert_equal_shape([reward, next_log_prob])
    return td_target(reward, discount, next_q - temperature * next_log_prob)


def compute_sac_actor_loss(
    actor: Callable[[Array], Array],
    value: Callable[[Array], Array],
    obs: Array,
    noise: Array,
    temperature: float | Array,
) -> tuple[Array, Array]:
    """Returns the scalars mean(α·log π(a | s) − Q(a)) and H = −mean log π(a | s), for a ~ π.

    Args:
        actor: From `obs` to [μ, log σ], of shape [batch, 2·action_size].
        value: Q, from actions in the states `obs` to [batch].
        obs: s, [batch, obs_size].
        noise: Standard normal, [batch, action_size].
        temperature: The scalar α.
    """
    action, log_prob = sample_squashed_gaussian(actor(obs), noise)
    q = value(action)
    chex.assert_equal_shape([q, log_prob])
    return jnp.mean(temperature * log_prob - q), -log_prob.mean()


def compute_temperature_loss(
    log_temperature: Array, entropy: Array, target: float | Array
) -> Array:
    """Returns the scalar log α·(H − H*), so α falls while the entropy is above its target.

    Args:
        log_temperature: The scalar log α.
        entropy: The scalar H.
        target: The scalar H*, for a whole action.
    """
    chex.assert_rank([log_temperature, entropy, target], 0)
    return log_temperature * (entropy - target)


class GaussianActor(nn.Module):
    width: int
    action_size: int
    activation: Activation

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        sizes = self.width, self.width, 2 * self.action_size
        return MLP(sizes, activation=self.activation, output_gain=0.1)(obs)


class FusedEnsembleCritic(nn.Module):
    """Independent Q heads, [heads, batch], whose first layers are fused into one product."""

    width: int
    heads: int
    use_layer_norm: bool = False

    @nn.compact
    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        # With separate layers, the action's gradient does not compute the observation's.
        size = self.heads * self.width
        hidden = apply_dense(obs, size, name="trunk") + apply_dense(
            action, size, name="trunk_action"
        )
        values = [
            MLP((self.width, 1), self.use_layer_norm)(
                nn.relu(apply_layer_norm(x) if self.use_layer_norm else x)
            )
            for x in jnp.split(hidden, self.heads, axis=-1)
        ]
        return jnp.stack(values)[..., 0]


class StackedCritics(nn.Module):
    """Concatenates the heads of `critics` along axis 0."""

    critics: tuple[nn.Module, ...]

    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        return jnp.concatenate([critic(obs, action, member) for critic in self.critics])


class SACPolicyState(struct.PyTreeNode):
    actor: EMATrainState
    log_temperature: TrainState[Array]

    @property
    def temperature(self) -> Array:
        return jnp.exp(self.log_temperature.model)


class SACState(struct.PyTreeNode):
    policy: SACPolicyState
    critic: TrainState[Network]
    target: Network
    policy_metrics: Metrics  # From the latest actor update.


class MaxEntropyLearner(Learner):
    """SAC's policy, for any critic."""

    actor_width: Count = 1024  # Hidden width of the actor.
    actor_activation: Activation = "tanh"  # The actor's activation function.
    learning_rate: Positive = 1e-4  # The learning rate of every network, and of α.
    temperature: Positive = 0.01  # The initial entropy coefficient α.
    learns_temperature: bool = True  # Whether α is tuned towards `target_entropy`.
    ema_rate: Rate = 1.0  # EMA rate of the actor used in evaluation. 1: no averaging.
    target_entropy: float = -0.5  # The target entropy per action dimension.

    def init_policy(
        self,
        key: Key,
        obs_size: int,
        action_size: int,
        pixel_encoder: PixelEncoderSpec | None = None,
    ) -> SACPolicyState:
        module = GaussianActor(self.actor_width, action_size, self.actor_activation)
        actor = Network.create(add_pixel_encoder(pixel_encoder, module), key, jnp.zeros(obs_size))
        log_temperature = jnp.log(jnp.asarray(self.temperature, jnp.float32))
        return SACPolicyState(EMATrainState.create(actor), TrainState.create(log_temperature))

    def act(self, state: SACState, obs: Array, key: Key, explore: bool | Array) -> Array:
        actor = state.policy.actor
        outputs = select_if_exploring(explore, actor.train_state.model, actor.average)(obs)
        noise = jax.random.normal(key, (*outputs.shape[:-1], outputs.shape[-1] // 2))
        return sample_squashed_gaussian(outputs, explore * noise)[0]

    def update_policy(
        self, policy: SACPolicyState, obs: Array, value: Callable[[Array], Array], noise: Array
    ) -> tuple[SACPolicyState, Metrics]:
        """Takes one step of the actor towards actions of high `value`, and one of α."""
        objective = functools.partial(
            compute_sac_actor_loss,
            value=value,
            obs=obs,
            noise=noise,
            temperature=policy.temperature,
        )
        train_state, loss, entropy = policy.actor.train_state.minimize_loss_with_aux(
            objective, self.learning_rate
        )
        log_temperature = policy.log_temperature
        if self.learns_temperature:
            target = self.target_entropy * noise.shape[-1]
            log_temperature, _ = log_temperature.minimize_loss(
                lambda x: compute_temperature_loss(x, entropy, target), self.learning_rate
            )
        metrics = {"actor_loss": loss, "entropy": entropy, "temperature": policy.temperature}
        return SACPolicyState(
            policy.actor.update_ema(train_state, self.ema_rate), log_temperature
        ), metrics


class SAC(MaxEntropyLearner):
    critic_width: Count = 1024  # Hidden width of the critic.
    critic_heads: Count = 2  # The number of critic heads.
    critic_norm: bool = True  # LayerNorm in the critic.
    #: Residual blocks of the critic, each with LayerNorm. 0: an MLP.
    critic_blocks: NonNegativeInt = 0
    critic_optimizer: OptimizerName = "adam"  # Adam, or SOAP, which needs fewer updates.
    actor_every: Count = 1  # Critic updates per actor update.
    target_rate: Rate = 0.005  # Polyak rate of the target critic.

    supports_pixels: ClassVar[bool] = True

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> SACState:
        """With a pixel encoder, the actor and each of the critic's heads get a CNN of their own."""
        actor_key, critic_key = jax.random.split(key)
        obs, action = jnp.zeros((1, obs_size)), jnp.zeros((1, action_size))
        critic = select_critic(options, self.critic_blocks, FusedEnsembleCritic)
        pixel_encoder = options.pixel_encoder
        module = critic(self.critic_width, self.critic_heads, self.critic_norm)
        if pixel_encoder:
            heads = [
                critic(self.critic_width, 1, self.critic_norm) for _ in range(self.critic_heads)
            ]
            module = StackedCritics(tuple(add_pixel_encoder(pixel_encoder, head) for head in heads))
        q = Network.create(module, critic_key, obs, action)
        policy = self.init_policy(actor_key, obs_size, action_size, pixel_encoder)
        metrics = init_metrics("actor_loss", "entropy", "temperature")
        return SACState(policy, TrainState.create(q, self.critic_optimizer), q, metrics)

    def inherit(
        self, state: SACState, pretrained: SACState, critic: CriticPart = "none"
    ) -> SACState:
        actor = pretrained.policy.actor.average
        check_same_module("actor", state.policy.actor.average, actor)
        q = copy_critic_parameters(state.critic.model, pretrained.critic.model, critic)
        policy = state.policy.replace(actor=state.policy.actor.reset_model(actor))
        return state.replace(policy=policy, critic=state.critic.reset_model(q), target=q)

    def update(self, state: SACState, batch: Batch, key: Key) -> tuple[SACState, Metrics]:
        target_noise, actor_noise = jax.random.normal(key, (2, *batch.action.shape))
        policy = state.policy

        outputs = policy.actor.train_state.model(batch.next_obs)
        next_action, log_prob = sample_squashed_gaussian(outputs, target_noise)
        next_q = state.target(*get_critic_inputs(batch, batch.next_obs, next_action))
        target = compute_sac_target(
            batch.reward, batch.discount, next_q, log_prob, policy.temperature
        )
        inputs = get_critic_inputs(batch, batch.obs, batch.action)
        critic, loss = state.critic.minimize_loss(
            lambda q: compute_critic_loss(q(*inputs), target) / 2, self.learning_rate
        )

        def compute_value(action: Array) -> Array:
            return critic.model(batch.obs, action).min(0)

        policy, metrics = update_periodically(
            self.actor_every,
            state.critic.steps,
            lambda policy: self.update_policy(policy, batch.obs, compute_value, actor_noise),
            policy,
            state.policy_metrics,
        )
        state = SACState(
            policy,
            critic,
            compute_polyak_average(state.target, critic.model, self.target_rate),
            metrics,
        )
        return state, metrics | {"critic_loss": loss, "q": target.mean()}
