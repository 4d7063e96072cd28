"""Implicit Q-learning (Kostrikov et al., 2022): expectile regression on the data's actions."""

from typing import Annotated

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Gt, Lt
from flax import struct

from exjax.networks.layers import MLP
from exjax.networks.model import Network, OptimizerName, TrainState, compute_polyak_average
from exjax.networks.residual import ResidualCritic
from exjax.settings import Count, NonNegativeInt, Positive, Rate, Settings
from exjax.types import Array, Batch, Key, Metrics


def expectile_loss(u: Array, expectile: float | Array) -> Array:
    """Returns the scalar mean |τ − 1[u < 0]|·u².

    Args:
        u: The residuals, target minus prediction, of any shape.
        expectile: The scalar τ, in (0, 1).
    """
    chex.assert_rank(expectile, 0)
    return jnp.mean(jnp.abs(expectile - (u < 0)) * u**2)


def compute_iql_value_loss(value: Array, target_q: Array, expectile: float | Array) -> Array:
    """Returns the scalar mean |τ − 1[u < 0]|·u², with u = min_j Q̄_j(s, a) − V(s).

    Args:
        value: V(s), [batch].
        target_q: The target critic's values Q̄_j(s, a) of the data's actions, [heads, batch].
        expectile: The scalar τ, in (0, 1).
    """
    chex.assert_shape([value, target_q], [(None,), (None, len(value))])
    return expectile_loss(target_q.min(0) - value, expectile)


def compute_iql_critic_loss(
    q: Array, reward: Array, discount: Array, next_value: Array, mask: Array | bool = True
) -> Array:
    """Returns the scalar mean, over heads and rows, of mask·(Q_j(s, a) − r − γⁿ·V(s'))².

    Args:
        q: Q_j(s, a), [heads, batch].
        reward: The discounted n-step reward r, [batch].
        discount: γⁿ, or 0 after termination, [batch].
        next_value: V(s'), [batch].
        mask: False in the rows that have no V(s'), [batch] or scalar.
    """
    chex.assert_equal_shape([q[0], reward, discount, next_value])
    chex.assert_rank(mask, {0, 1})
    return jnp.mean(mask * (q - reward - discount * next_value) ** 2)


class IndependentEnsembleCritic(nn.Module):
    """One MLP per head, [heads, ...]. `obs` broadcasts against the leading axes of `action`."""

    sizes: tuple[int, ...]
    use_layer_norm: bool
    heads: int

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        obs = jnp.broadcast_to(obs, (*action.shape[:-1], obs.shape[-1]))
        heads = [MLP(self.sizes, self.use_layer_norm)(action, obs) for _ in range(self.heads)]
        return jnp.stack(heads)[..., 0]


class IQLState(struct.PyTreeNode):
    q: TrainState[Network]  # (obs, action) -> [heads, ...]
    target: Network
    value: TrainState[Network]

    def compute_target_q(self, obs: Array, action: Array) -> Array:
        """Returns min_j Q̄_j. The leading axes of `obs` broadcast against those of `action`."""
        return self.target(obs, action).min(0)


class IQL(Settings):
    width: Count = 256  # Hidden width of Q and V.
    heads: Count = 2  # The number of Q heads.
    use_layer_norm: bool = False  # LayerNorm before each ReLU.
    q_blocks: NonNegativeInt = 0  # Residual blocks of Q, each with LayerNorm. 0: an MLP, like V.
    #: τ. Above 0.5, V tends to the value of the best actions.
    expectile: Annotated[float, Gt(0), Lt(1)] = 0.7
    optimizer: OptimizerName = "adam"  # Adam, or SOAP, which needs fewer updates.
    learning_rate: Positive = 3e-4  # The learning rate of Q and V.
    target_rate: Rate = 0.005  # Polyak rate of the target critic.

    def init(self, key: Key, obs_size: int, action_size: int) -> IQLState:
        q_key, value_key = jax.random.split(key)
        obs, action = jnp.zeros(obs_size), jnp.zeros(action_size)
        head = MLP((self.width, self.width, 1), self.use_layer_norm)
        module = (
            ResidualCritic(self.width, self.heads, self.q_blocks)
            if self.q_blocks
            else IndependentEnsembleCritic(head.sizes, self.use_layer_norm, self.heads)
        )
        q = Network.create(module, q_key, obs, action)
        value = Network.create(head, value_key, obs)
        return IQLState(
            TrainState.create(q, self.optimizer), q, TrainState.create(value, self.optimizer)
        )

    def update(self, state: IQLState, batch: Batch) -> tuple[IQLState, Metrics]:
        q, next_value = state.target(batch.obs, batch.action), state.value.model(batch.next_obs)
        value, loss = state.value.minimize_loss(
            lambda v: compute_iql_value_loss(v(batch.obs)[:, 0], q, self.expectile),
            self.learning_rate,
        )
        state, metrics = self.fit_q(state.replace(value=value), batch, next_value[:, 0])
        return state, metrics | {"value_loss": loss}

    def fit_q(
        self, state: IQLState, batch: Batch, next_value: Array, mask: Array | bool = True
    ) -> tuple[IQLState, Metrics]:
        """Takes one step of Q towards r + γⁿ·`next_value`, in the rows where `mask` is true."""
        q, loss = state.q.minimize_loss(
            lambda q: compute_iql_critic_loss(
                q(batch.obs, batch.action), batch.reward, batch.discount, next_value, mask
            ),
            self.learning_rate,
        )
        state = state.replace(
            q=q, target=compute_polyak_average(state.target, q.model, self.target_rate)
        )
        return state, {"critic_loss": loss, "next_value": next_value.mean()}
