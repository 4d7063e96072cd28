"""Plan scorers, which estimate the value J of a plan."""

import abc
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Gt, Lt
from flax import struct

from exjax.learners.iql import expectile_loss
from exjax.networks.layers import MLP, Activation
from exjax.networks.model import Network, TrainState, compute_polyak_average
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.transformer import PlanTransformer, TransformerConfig, linear
from exjax.settings import Count, Rate, Settings
from exjax.types import Array, Batch, Features, Key, Metrics


def compute_plan_critic_loss(
    critic: Callable[[Array], Array], plans: Array, returns: Array
) -> Array:
    """Returns the scalar E (J(τ) − R)².

    Args:
        critic: J, from [batch, horizon, features] to [batch].
        plans: τ, [batch, horizon, features].
        returns: R, the return from each plan's first state, [batch].
    """
    scores = critic(plans)
    chex.assert_shape([scores, returns], (len(plans),))
    return jnp.mean((scores - returns) ** 2)


def compute_value_scorer_loss(values: Array, targets: Array, expectile: float | Array) -> Array:
    """Returns the scalar 2·E |τ − 1[u < 0]|·u² with u = y − V(s): at τ = 0.5, the mean of u².

    Args:
        values: V(s), [batch].
        targets: y = r + γⁿ·V̄(s'), [batch].
        expectile: τ.
    """
    chex.assert_equal_shape([values, targets])
    return 2 * expectile_loss(targets - values, expectile)


def compute_value_sum_score(values: Array, use_running_max: bool = False) -> Array:
    """Returns J = Σ_h V(s_h), or with `use_running_max` Σ_h max_{i≤h} V(s_i): [plans].

    Args:
        values: V at each plan's states after the first, [plans, horizon − 1].
        use_running_max: For tasks in which reaching the goal once is enough.
    """
    chex.assert_rank(values, 2)
    return jnp.sum(jax.lax.cummax(values, axis=1) if use_running_max else values, -1)


class ScorerBatch(NamedTuple):
    """A scorer's training batch. States are given as features."""

    plans: Array  # [plan, horizon, features]
    returns: Array  # [plan], scaled to [-1, 1] over the dataset
    strides: Batch  # Transitions that span one stride.


class PlanScorer(Settings, abc.ABC):
    """A trainable estimate of the value of a plan."""

    needs_goal: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, key: Key, plan: Array) -> Any:
        """Returns the initial state, for the features of an example `plan` [horizon, features]."""

    @abc.abstractmethod
    def update(self, state: Any, batch: ScorerBatch, total_steps: int) -> tuple[Any, Metrics]:
        """Takes one of `total_steps` training steps. Returns the new state and metrics."""

    @abc.abstractmethod
    def score_plans(self, state: Any, feature_fn: Features, plans: Array, carry: Any) -> Array:
        """Returns J, [plans], for unscaled `plans`. Higher is better. `carry` holds any goal."""


class PlanCriticNet(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(self, plans: Array) -> Array:
        return linear(1)(PlanTransformer(self.config)(plans)[..., 0, :])[..., 0]


class PlanCritic(PlanScorer):
    """Scores a plan by regression on the return from its first state."""

    net: TransformerConfig = TransformerConfig()  # The critic's transformer.
    optimizer: AdamWConfig = AdamWConfig()  # The critic's AdamW.

    def init(self, key: Key, plan: Array) -> TrainState[Network]:
        return TrainState.create(Network.create(PlanCriticNet(self.net), key, plan))

    def update(
        self, state: TrainState[Network], batch: ScorerBatch, total_steps: int
    ) -> tuple[TrainState[Network], Metrics]:
        state, loss = self.optimizer.minimize_loss(
            state,
            lambda critic: compute_plan_critic_loss(critic, batch.plans, batch.returns),
            total_steps,
        )
        return state, {"scorer_loss": loss}

    def score_plans(
        self, state: TrainState[Network], feature_fn: Features, plans: Array, carry: Any
    ) -> Array:
        return state.model(feature_fn(plans))


class ValueState(struct.PyTreeNode):
    train_state: TrainState[Network]
    target: Network


class ValueSumScorer(PlanScorer):
    """Scores a plan by the sum of a state value function over its future states."""

    width: Count = 256  # Hidden width of the value network.
    activation: Activation = "mish"  # Its activation function.
    #: The expectile of the TD loss. Above 0.5, V tends to the value of the best trajectories.
    expectile: Annotated[float, Gt(0), Lt(1)] = 0.5
    target_rate: Rate = 0.005  # Polyak rate of the target network.
    #: The value network's AdamW.
    optimizer: AdamWConfig = AdamWConfig(final_learning_rate_fraction=1.0)
    latched: bool = False  # Sums the running maximum of V, for goals that count once reached.

    def init(self, key: Key, plan: Array) -> ValueState:
        module = MLP((self.width, self.width, 1), True, self.activation, output_gain=0.1)
        value = Network.create(module, key, plan)
        return ValueState(TrainState.create(value), value)

    def update(
        self, state: ValueState, batch: ScorerBatch, total_steps: int
    ) -> tuple[ValueState, Metrics]:
        transitions = batch.strides
        next_values = state.target(transitions.next_obs)[:, 0]
        targets = transitions.reward + transitions.discount * next_values
        train_state, loss = self.optimizer.minimize_loss(
            state.train_state,
            lambda net: compute_value_scorer_loss(
                net(transitions.obs)[:, 0], targets, self.expectile
            ),
            total_steps,
        )
        state = ValueState(
            train_state, compute_polyak_average(state.target, train_state.model, self.target_rate)
        )
        return state, {"scorer_loss": loss, "value": targets.mean()}

    def score_plans(
        self, state: ValueState, feature_fn: Features, plans: Array, carry: Any
    ) -> Array:
        values = state.train_state.model(feature_fn(plans[:, 1:]))[..., 0]
        return compute_value_sum_score(values, self.latched)
