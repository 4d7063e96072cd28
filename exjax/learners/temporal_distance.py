"""An encoder φ whose distances estimate step counts: maximal overall, and bounded per step."""

import functools
from collections.abc import Callable

import chex
import flax.linen as nn
import jax.numpy as jnp
from flax import struct

from exjax.networks.cnn import PixelEncoderSpec, add_pixel_encoder
from exjax.networks.layers import MLP, compute_safe_norm
from exjax.networks.model import Network, TrainState
from exjax.settings import Count, NonNegative, Positive, Settings
from exjax.types import Array, Key, Metrics


def spread_loss(distance: Array, horizon: float | Array, softplus_scale: float | Array) -> Array:
    """Returns the scalar mean k·softplus((horizon − d)/k), which pushes pairs apart.

    Args:
        distance: d, for random pairs of states, of any shape.
        horizon: The scalar distance at which the gradient has halved.
        softplus_scale: The scalar k.
    """
    chex.assert_rank([horizon, softplus_scale], 0)
    return jnp.mean(softplus_scale * nn.softplus((horizon - distance) / softplus_scale))


def step_slack(phi: Array, next_phi: Array, limit: float | Array) -> Array:
    """Returns the scalar mean min(ε, 1 − ‖φ(s') − φ(s)‖²/D), negative if steps are too long.

    Args:
        phi: φ(s), [batch, D].
        next_phi: φ(s'), [batch, D].
        limit: ε.
    """
    chex.assert_equal_shape([phi, next_phi])
    return jnp.mean(jnp.minimum(limit, 1 - jnp.mean((next_phi - phi) ** 2, -1)))


def compute_tldr_encoder_loss(
    phi: Array,
    next_phi: Array,
    multiplier: float | Array,
    slack_limit: float | Array = 1e-3,
    horizon: float | Array = 500.0,
    softplus_scale: float | Array = 100.0,
) -> tuple[Array, Array]:
    """Returns the scalars spread(‖φ(s) − φ(g)‖) − λ·slack, and slack.

    The goal g of a row is the previous row's s', so rows must be independent samples.

    Args:
        phi: φ(s), [batch, D].
        next_phi: φ(s'), one step later, [batch, D].
        multiplier: The scalar λ.
        slack_limit: ε in `step_slack`.
        horizon: As in `spread_loss`.
        softplus_scale: As in `spread_loss`.
    """
    chex.assert_rank([phi, multiplier], [2, 0])
    slack = step_slack(phi, next_phi, slack_limit)
    distance = compute_safe_norm(phi - jnp.roll(next_phi, 1, axis=0))
    return spread_loss(distance, horizon, softplus_scale) - multiplier * slack, slack


def compute_dual_loss(log_multiplier: Array, slack: Array) -> Array:
    """Returns the scalar log λ·slack. A step down it raises λ while slack is negative.

    Args:
        log_multiplier: The scalar log λ.
        slack: The scalar from `step_slack`, before the encoder's step.
    """
    chex.assert_rank([log_multiplier, slack], 0)
    return log_multiplier * slack


class EncoderState(struct.PyTreeNode):
    phi: TrainState[Network]
    log_multiplier: TrainState[Array]


class ConstrainedEncoder(Settings):
    """Minimizes a loss of φ while a Lagrange multiplier λ keeps its steps within √D."""

    size: Count = 4  # D: the dimension of φ.
    width: Count = 1024  # Hidden width of φ.
    output_scale: Positive = 1.0  # Multiplies φ, so that it learns large distances sooner.
    learning_rate: Positive = 5e-4  # Adam's learning rate.
    slack: NonNegative = 1e-3  # ε: the cap on a transition's slack in the constraint.
    initial_lagrange_multiplier: Positive = 3000.0  # The initial λ.
    multiplier_learning_rate: NonNegative = 1e-4  # Adam's learning rate for λ.

    def init(
        self, key: Key, input_size: int, pixel_encoder: PixelEncoderSpec | None = None
    ) -> EncoderState:
        module = add_pixel_encoder(pixel_encoder, MLP((self.width, self.width, self.size)))
        phi = Network.create(module, key, jnp.zeros(input_size))
        log_multiplier = jnp.log(jnp.asarray(self.initial_lagrange_multiplier, jnp.float32))
        return EncoderState(TrainState.create(phi), TrainState.create(log_multiplier))

    def encode_states(self, state: EncoderState, inputs: Array) -> Array:
        return self.output_scale * state.phi.model(inputs)

    def encode_normalized(self, state: EncoderState, inputs: Array) -> Array:
        """Returns φ(`inputs`)/√D, in which the constraint bounds a step's length by 1."""
        return self.encode_states(state, inputs) / self.size**0.5

    def distance(self, state: EncoderState, inputs: Array, goals: Array) -> Array:
        return compute_safe_norm(
            self.encode_normalized(state, inputs) - self.encode_normalized(state, goals)
        )

    def minimize_loss(
        self,
        state: EncoderState,
        inputs: Array,
        next_inputs: Array,
        loss: Callable[[Array, Array, Array, float], tuple[Array, Array]],
    ) -> tuple[EncoderState, Metrics]:
        """Updates φ and log λ once. `loss(φ(s), φ(s'), λ, ε)` returns (loss, slack)."""
        multiplier = jnp.exp(state.log_multiplier.model)
        stacked_inputs = jnp.vstack([inputs, next_inputs])
        phi, value, slack = state.phi.minimize_loss_with_aux(
            lambda network: loss(
                *self._encode_halves(network, stacked_inputs), multiplier, self.slack
            ),
            self.learning_rate,
        )
        log_multiplier, _ = state.log_multiplier.minimize_loss(
            functools.partial(compute_dual_loss, slack=slack), self.multiplier_learning_rate
        )
        metrics = {"encoder_loss": value, "step_slack": slack, "multiplier": multiplier}
        return EncoderState(phi, log_multiplier), metrics

    def _encode_halves(self, network: Network, inputs: Array) -> tuple[Array, Array]:
        phi, next_phi = jnp.split(self.output_scale * network(inputs), 2)
        return phi, next_phi


class TemporalDistanceEncoder(ConstrainedEncoder):
    """TLDR's φ, which maximizes the distances between random pairs of states."""

    horizon: NonNegative = 500.0  # The distance at which the spread loss's gradient has halved.
    softplus_scale: Positive = 100.0  # The scale k of the softplus in the spread loss.

    def update(
        self, state: EncoderState, inputs: Array, next_inputs: Array
    ) -> tuple[EncoderState, Metrics]:
        loss = functools.partial(
            compute_tldr_encoder_loss, horizon=self.horizon, softplus_scale=self.softplus_scale
        )
        return self.minimize_loss(state, inputs, next_inputs, loss)
