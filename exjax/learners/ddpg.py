"""DDPG as in URLB (Laskin et al., 2021): clipped noise in both losses, and no target actor."""

import functools
from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from exjax.learners.annealing import Annealing
from exjax.learners.base import (
    DEFAULT_OPTIONS,
    CriticPart,
    InitOptions,
    Learner,
    check_same_module,
    copy_critic_parameters,
    select_critic,
)
from exjax.networks.layers import MLP, Trunk
from exjax.networks.model import (
    Network,
    OptimizerName,
    TrainState,
    compute_polyak_average,
    init_metrics,
    update_periodically,
)
from exjax.settings import Count, NonNegative, NonNegativeInt, Positive, Rate
from exjax.types import Array, Batch, Key, Metrics


def add_action_noise(pre_tanh: Array, noise: Array) -> Array:
    """Returns a = clip(tanh(pre_tanh) + noise, −1, 1). The gradient passes through the clip.

    Args:
        pre_tanh: The actor's output, [..., action_size].
        noise: The scaled noise, of the same shape.
    """
    chex.assert_shape(noise, jnp.shape(pre_tanh))
    action = jnp.tanh(pre_tanh) + noise
    return jax.lax.stop_gradient(jnp.clip(action, -1, 1)) + (action - jax.lax.stop_gradient(action))


def td_target(reward: Array, discount: Array, next_q: Array) -> Array:
    """Returns y = r + γⁿ·min_j Q̄_j(s', a'), of shape [batch].

    Args:
        reward: The discounted n-step reward r, [batch].
        discount: γⁿ, or 0 after termination, [batch].
        next_q: The target critic's values Q̄_j(s', a'), [heads, batch].
    """
    chex.assert_equal_shape([reward, discount, next_q[0]])
    return reward + discount * next_q.min(0)


def compute_critic_loss(q: Array, target: Array) -> Array:
    """Returns the scalar Σ_j mean (Q_j − y)².

    Args:
        q: Q_j(s, a), [heads, batch].
        target: y, [batch].
    """
    chex.assert_shape(q, (None, *target.shape))
    return ((q - target) ** 2).mean(1).sum()


def compute_ddpg_actor_loss(
    actor: Callable[[Array], Array],
    critic: Callable[[Array, Array], Array],
    obs: Array,
    noise: Array,
    penalty: float | Array = 0.0,
) -> Array:
    """Returns the scalar −mean min_j Q_j(s, clip(tanh μ(s) + noise)) + penalty·mean μ(s)².

    Args:
        actor: μ, from `obs` to [batch, action_size], before the tanh.
        critic: Q, from `obs` and actions to [heads, batch].
        obs: s, [batch, obs_size].
        noise: The scaled and clipped noise, [batch, action_size].
        penalty: The weight of the term that keeps the tanh from saturating.
    """
    pre_tanh = actor(obs)
    q = critic(obs, add_action_noise(pre_tanh, noise))
    chex.assert_shape(q, (None, len(obs)))
    return -q.min(0).mean() + penalty * jnp.mean(pre_tanh**2)


def get_critic_inputs(batch: Batch, obs: Array, action: Array) -> tuple[Array, ...]:
    """Returns a critic's arguments, with each row's ensemble member only if `batch` has them."""
    return (obs, action, batch.extras["member"]) if "member" in batch.extras else (obs, action)


class DeterministicActor(nn.Module):
    """Maps observations to actions before the tanh."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return MLP((self.width, self.outputs))(Trunk(self.width)(obs))


class SharedTrunkCritic(nn.Module):
    """Q heads on a shared trunk, [heads, batch]. It ignores `member`."""

    width: int
    heads: int
    use_layer_norm: bool = False

    @nn.compact
    def __call__(self, obs: Array, action: Array, member: Array | None = None) -> Array:
        hidden = Trunk(self.width, name="trunk")(obs, action)
        heads = [MLP((self.width, 1), self.use_layer_norm)(hidden) for _ in range(self.heads)]
        return jnp.stack(heads)[..., 0]


class DDPGState(struct.PyTreeNode):
    actor: TrainState[Network]
    critic: TrainState[Network]
    target: Network
    policy_metrics: Metrics  # From the latest actor update.


class DDPG(Learner):
    actor_width: Count = 1024  # Hidden width of the actor.
    critic_width: Count = 1024  # Hidden width of the critic.
    critic_heads: Count = 2  # The number of critic heads.
    critic_norm: bool = False  # LayerNorm in the heads, which stabilizes a single-head critic.
    #: Residual blocks of the critic, each with LayerNorm. 0: URLB's critic.
    critic_blocks: NonNegativeInt = 0
    critic_optimizer: OptimizerName = "adam"  # Adam, or SOAP, which needs fewer updates.
    actor_every: Count = 1  # Critic updates per actor update.
    learning_rate: Positive = 1e-4  # The learning rate of the actor and the critic.
    target_rate: Rate = 0.01  # Polyak rate of the target critic.
    noise: NonNegative = 0.2  # Standard deviation of the action noise.
    noise_clip: NonNegative = 0.3  # Bound on that noise in the losses. Exploration is unclipped.
    action_penalty: NonNegative = 0.0  # Weight of the actor's squared output before the tanh.
    annealing: Annealing = Annealing()  # Decay of `learning_rate` and `noise`.

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> DDPGState:
        actor_key, critic_key = jax.random.split(key)
        obs, action = jnp.zeros((1, obs_size)), jnp.zeros((1, action_size))
        actor = Network.create(DeterministicActor(self.actor_width, action_size), actor_key, obs)
        module = select_critic(options, self.critic_blocks, SharedTrunkCritic)(
            self.critic_width, self.critic_heads, self.critic_norm
        )
        q = Network.create(module, critic_key, obs, action)
        critic = TrainState.create(q, self.critic_optimizer)
        return DDPGState(TrainState.create(actor), critic, q, init_metrics("actor_loss"))

    def inherit(
        self, state: DDPGState, pretrained: DDPGState, critic: CriticPart = "none"
    ) -> DDPGState:
        check_same_module("actor", state.actor.model, pretrained.actor.model)
        q = copy_critic_parameters(state.critic.model, pretrained.critic.model, critic)
        actor = state.actor.reset_model(pretrained.actor.model)
        return state.replace(actor=actor, critic=state.critic.reset_model(q), target=q)

    def act(self, state: DDPGState, obs: Array, key: Key, explore: bool | Array) -> Array:
        pre_tanh = state.actor.model(obs)
        deviation = explore * self.noise * self.annealing.compute_factor(state.critic.steps)
        return add_action_noise(pre_tanh, deviation * jax.random.normal(key, pre_tanh.shape))

    def update(self, state: DDPGState, batch: Batch, key: Key) -> tuple[DDPGState, Metrics]:
        factor = self.annealing.compute_factor(state.critic.steps)
        learning_rate = factor * self.learning_rate
        noise = factor * self.noise * jax.random.normal(key, (2, *batch.action.shape))
        target_noise, actor_noise = jnp.clip(noise, -self.noise_clip, self.noise_clip)

        next_action = add_action_noise(state.actor.model(batch.next_obs), target_noise)
        next_q = state.target(*get_critic_inputs(batch, batch.next_obs, next_action))
        target = td_target(batch.reward, batch.discount, next_q)
        inputs = get_critic_inputs(batch, batch.obs, batch.action)
        critic, critic_loss = state.critic.minimize_loss(
            lambda q: compute_critic_loss(q(*inputs), target), learning_rate
        )
        actor_loss = functools.partial(
            compute_ddpg_actor_loss,
            critic=critic.model,
            obs=batch.obs,
            noise=actor_noise,
            penalty=self.action_penalty,
        )

        def update_actor(actor: TrainState[Network]) -> tuple[TrainState[Network], Metrics]:
            actor, loss = actor.minimize_loss(actor_loss, learning_rate)
            return actor, {"actor_loss": loss}

        actor, metrics = update_periodically(
            self.actor_every, state.critic.steps, update_actor, state.actor, state.policy_metrics
        )
        target_critic = compute_polyak_average(state.target, critic.model, self.target_rate)
        state = DDPGState(actor, critic, target_critic, metrics)
        return state, metrics | {"critic_loss": critic_loss, "q": target.mean()}
