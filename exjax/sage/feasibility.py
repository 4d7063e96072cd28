"""The feasibility test: the AUROC of an energy between corrupted and real held-out steps."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from exjax.types import Array, Key

CORRUPTED_STEPS = 4  # The number of consecutive corrupted steps.
NOISE_SCALE = 0.5  # In standard deviations of the actions or states.


class Windows(NamedTuple):
    states: Array  # [window, steps + 1, obs]
    actions: Array  # [window, steps, action]


class CorruptedWindows(NamedTuple):
    windows: Windows
    changed: Array  # [window, steps]: true where the step differs from the data.


def compute_auroc(positive: Array, negative: Array, mask: Array) -> Array:
    """Returns the scalar P(positive > negative) + ½·P(tie), or 0.5 if `mask` is all false.

    Args:
        positive: Scores of the positive class, of any shape.
        negative: Scores of the negative class, of the same shape.
        mask: Booleans of the same shape. All pairs of the selected entries are compared.
    """
    chex.assert_equal_shape([positive, negative, mask])
    negative = jnp.sort(jnp.where(mask, negative, jnp.inf), axis=None)
    less_count, less_equal_count = (
        jnp.searchsorted(negative, positive, side) for side in ("left", "right")
    )
    count = jnp.maximum(mask.sum(), 1)
    probability = jnp.sum((less_count + less_equal_count) / (2 * count), where=mask) / count
    return jnp.where(mask.any(), probability, 0.5)


def perturb_windows(clean: Windows, donor_actions: Array, key: Key) -> dict[str, CorruptedWindows]:
    """Returns three corruptions of one random span of each window.

    "swap" takes its actions from `donor_actions`, "action_noise" adds noise to its actions, and
    "displaced" adds noise to its states.
    """
    start_key, action_key, state_key = jax.random.split(key, 3)
    states, actions = clean
    steps, length = jnp.arange(actions.shape[1]), min(CORRUPTED_STEPS, actions.shape[1])
    start = jax.random.randint(start_key, (len(states), 1), 0, len(steps) - length + 1)
    in_span = (steps >= start) & (steps < start + length)

    def replace_actions(new_actions: Array) -> CorruptedWindows:
        # Saturated actions are often equal, and such a swap corrupts nothing.
        changed = in_span & jnp.any(new_actions != actions, axis=-1)
        return CorruptedWindows(
            Windows(states, jnp.where(in_span[..., None], new_actions, actions)), changed
        )

    noise = NOISE_SCALE * actions.std((0, 1)) * jax.random.normal(action_key, actions.shape)
    shift = NOISE_SCALE * states.std((0, 1)) * jax.random.normal(state_key, states[:, 1:].shape)
    return {
        "swap": replace_actions(donor_actions),
        "action_noise": replace_actions(jnp.clip(actions + noise, -1, 1)),
        "displaced": CorruptedWindows(
            Windows(states.at[:, 1:].add(in_span[..., None] * shift), actions), in_span
        ),
    }


def compute_corruption_auroc(
    error_fn: Callable[[Windows], Array], clean: Windows, corrupted: CorruptedWindows
) -> Array:
    """Returns the AUROC of `error_fn` between the changed steps and their clean versions."""
    return compute_auroc(error_fn(corrupted.windows), error_fn(clean), corrupted.changed)
