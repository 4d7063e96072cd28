"""SAGE's first stage: a state encoder that predicts a teacher's latents from masked windows."""

from typing import Annotated, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge, Le
from flax import struct

from exjax.errors import InputError
from exjax.networks.layers import apply_layer_norm, normalize_l2
from exjax.networks.model import Network, TrainState, compute_polyak_average
from exjax.networks.optimizers import AdamWConfig
from exjax.networks.transformer import Transformer, TransformerConfig
from exjax.settings import STATIC, Count, NonNegative, Settings, UnitInterval
from exjax.types import Array, Features, Key

MaskFraction = Annotated[float, Ge(0), Le(1), STATIC]
ADAMW = AdamWConfig(
    learning_rate=1e-4,
    warmup=0.025,
    final_learning_rate_fraction=0.01,
    weight_decay=1e-4,
    max_gradient_norm=1.0,
)
RESIDUAL_GAIN = 0.05
embedding_init = nn.initializers.normal(0.02)


def similarity_loss(predicted: Array, target: Array) -> Array:
    """Returns the scalar mean of (p/‖p‖ − y/‖y‖)², for `predicted` p and `target` y [..., d]."""
    chex.assert_equal_shape([predicted, target])
    return jnp.mean((normalize_l2(predicted) - normalize_l2(target)) ** 2)


def compute_variance_loss(predicted: Array) -> Array:
    """Returns the scalar mean_j (σ_j − 1)², where σ_j is over the rows of `predicted` [n, d]."""
    chex.assert_rank(predicted, 2)
    return jnp.mean((jnp.sqrt(predicted.var(0, ddof=1) + 1e-4) - 1) ** 2)


def compute_covariance_loss(predicted: Array) -> Array:
    """Returns the scalar Σ_{i≠j} C_ij² / d², where C is the covariance of `predicted` [n, d]."""
    chex.assert_rank(predicted, 2)
    covariance = jnp.atleast_2d(jnp.cov(predicted, rowvar=False))
    return jnp.mean((covariance * (1 - jnp.eye(len(covariance)))) ** 2)


def compute_norm_loss(predicted: Array) -> Array:
    """Returns the scalar (mean p² − 1)², over all entries p of `predicted` [n, d]."""
    chex.assert_rank(predicted, 2)
    return (jnp.mean(predicted**2) - 1) ** 2


def compute_jepa_loss(
    predictions: Array,
    target: Array,
    variance_weight: float | Array = 1.0,
    covariance_weight: float | Array = 0.1,
    norm_weight: float | Array = 0.05,
) -> Array:
    """Returns the scalar mean over views of L_similarity + w_v·L_variance + w_c·L_cov + w_n·L_norm.

    Args:
        predictions: The student's predicted latents from each masked view, [views, ..., d].
        target: The teacher's latents, [..., d].
        variance_weight: w_v, for `compute_variance_loss`.
        covariance_weight: w_c, for `compute_covariance_loss`.
        norm_weight: w_n, for `compute_norm_loss`.
    """
    chex.assert_shape(predictions, (None, *target.shape))
    target = target.reshape(-1, target.shape[-1])
    view_losses = [
        similarity_loss(predicted, target)
        + variance_weight * compute_variance_loss(predicted)
        + covariance_weight * compute_covariance_loss(predicted)
        + norm_weight * compute_norm_loss(predicted)
        for predicted in (view.reshape(target.shape) for view in predictions)
    ]
    return jnp.asarray(sum(view_losses)) / len(view_losses)


def _sample_sorted_indices(key: Key, row_count: int, size: int, count: int) -> Array:
    """Returns [row_count, count] distinct indices below `size`, ascending in each row."""
    return jnp.sort(jax.lax.top_k(jax.random.uniform(key, (row_count, size)), count)[1], axis=-1)


def _sample_mask(key: Key, row_count: int, size: int, masked_fraction: float) -> Array:
    """Returns [row_count, size] ones, with `masked_fraction` of each row 0: at least one if > 0."""
    count = max(int(masked_fraction * size), masked_fraction > 0)
    return 1 - jax.nn.one_hot(_sample_sorted_indices(key, row_count, size, count), size).sum(1)


class JEPAEncoder(nn.Module):
    width: int
    size: int
    residual: bool

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x = inputs
        for _ in range(2):
            x = apply_layer_norm(nn.gelu(nn.Dense(self.width)(x)))
        latents = nn.Dense(self.size)(x)
        return nn.Dense(self.size)(inputs) + RESIDUAL_GAIN * latents if self.residual else latents


class JEPAPredictor(nn.Module):
    """Predicts the latents at `offsets` (0 is the first step) after the `context` window."""

    config: TransformerConfig
    max_target_offset: int

    @nn.compact
    def __call__(self, context: Array, offsets: Array) -> Array:
        window, size = context.shape[-2:]
        positions = self.param(
            "positions", nn.initializers.normal(1.0), (window + self.max_target_offset, size)
        )
        queries = self.param("query", embedding_init, (size,)) + positions[window + offsets]
        tokens = jnp.concatenate([context + positions[:window], queries], axis=-2)
        outputs = Transformer(self.config)(tokens)[..., window:, :]
        x = jnp.concatenate(
            [
                outputs,
                self.param("offsets", embedding_init, (self.max_target_offset, size))[offsets],
            ],
            -1,
        )
        return nn.Dense(size)(nn.gelu(nn.Dense(2 * size)(apply_layer_norm(x))))


class JEPAStudent(NamedTuple):
    encoder: Network
    predictor: Network


class JEPAState(struct.PyTreeNode):
    student: TrainState[JEPAStudent]
    teacher: Network  # The moving average of the student's encoder, which later stages use.


class JEPA(Settings):
    """Trains the state encoder."""

    width: Count = 512  # Hidden width of the encoder. Latents have `net.width` entries.
    residual: bool = False  # Makes the encoder a linear map plus a small MLP term.
    net: TransformerConfig = TransformerConfig()  # The transformer that predicts target latents.
    window: Count = 16  # The number of context states.
    max_target_offset: Count = 5  # The largest offset of a target after the window, in steps.
    targets: Count = 3  # The number of targets per window.
    masked_entries: MaskFraction = 0.3  # Fraction of observation entries zeroed in each view.
    masked_steps: MaskFraction = 0.1  # Fraction of context steps zeroed in each view.
    variance_weight: NonNegative = 1.0  # Weight of the loss for unit variance.
    covariance_weight: NonNegative = 0.1  # Weight of the loss for uncorrelated entries.
    norm_weight: NonNegative = 0.05  # Weight of the loss for unit mean square.
    first_momentum: UnitInterval = 0.99  # The teacher's EMA momentum at the first step.
    last_momentum: UnitInterval = 0.9999  # Its momentum at the last step, after a cosine schedule.
    batch_size: Annotated[Count, Ge(2)] = 512  # Windows per update.
    optimizer: AdamWConfig = ADAMW  # The encoder's AdamW.

    def check_consistency(self) -> None:
        if self.targets > self.max_target_offset:
            raise InputError(
                f"targets={self.targets} exceeds max_target_offset={self.max_target_offset}"
            )

    def init(self, key: Key, example_features: Array) -> JEPAState:
        encoder_key, forecaster_key = jax.random.split(key)
        encoder = Network.create(
            JEPAEncoder(self.width, self.net.width, self.residual), encoder_key, example_features
        )
        example = jnp.zeros((self.window, self.net.width)), jnp.arange(self.targets)
        forecaster = Network.create(
            JEPAPredictor(self.net, self.max_target_offset), forecaster_key, *example
        )
        return JEPAState(TrainState.create(JEPAStudent(encoder, forecaster)), encoder)

    def mask_context(self, context: Array, key: Key) -> Array:
        """Returns `context` [batch, window, obs] with random entries and random steps zeroed."""
        entry_key, step_key = jax.random.split(key)
        entry_mask = _sample_mask(entry_key, len(context), context.shape[2], self.masked_entries)
        step_mask = _sample_mask(step_key, len(context), self.window, self.masked_steps)
        return context * entry_mask[:, None] * step_mask[..., None]

    def update(
        self, state: JEPAState, features: Features, states: Array, key: Key, total_steps: int
    ) -> tuple[JEPAState, Array]:
        """Trains on two masked views of `states` [batch, window + max_target_offset, obs]."""
        offset_key, *view_keys = jax.random.split(key, 3)
        offsets = _sample_sorted_indices(
            offset_key, len(states), self.max_target_offset, self.targets
        )
        target_states = jnp.take_along_axis(states, self.window + offsets[..., None], axis=1)
        target = state.teacher(features(target_states))
        context = states[:, : self.window]
        views = features(jnp.stack([self.mask_context(context, key) for key in view_keys]))
        view_offsets = jnp.stack([offsets] * len(views))
        weights = self.variance_weight, self.covariance_weight, self.norm_weight
        student, loss = self.optimizer.minimize_loss(
            state.student,
            lambda model: compute_jepa_loss(
                model.predictor(model.encoder(views), view_offsets), target, *weights
            ),
            total_steps,
        )
        progress = (1 - jnp.cos(jnp.pi * student.steps / total_steps)) / 2
        momentum = self.first_momentum + (self.last_momentum - self.first_momentum) * progress
        return JEPAState(
            student, compute_polyak_average(state.teacher, student.model.encoder, 1 - momentum)
        ), loss
