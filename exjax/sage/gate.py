"""SAGE's plan selection (Lu et al., 2026), for the scores and energies of any planner."""

import chex
import jax.numpy as jnp

from exjax.types import Array


def compute_keep_mask(energies: Array, keep: float | Array) -> Array:
    """Returns whether each of `energies` [..., n] is among the max(1, ⌈keep·n⌉) lowest."""
    ranks = jnp.argsort(jnp.argsort(energies, axis=-1), axis=-1)
    # In float32, 0.6 × 50 exceeds 30, and would be rounded up to 31.
    return ranks < jnp.maximum(jnp.ceil(keep * energies.shape[-1] * (1 - 1e-6)), 1)


def choose(
    scores: Array, energies: Array, keep: float | Array = 0.8, penalty: float | Array = 0.1
) -> Array:
    """Returns argmax J − λ·E over the plans of lowest energy, [...]. NaN ranks last.

    Args:
        scores: J, [..., plans].
        energies: E, [..., plans].
        keep: The fraction of plans that pass the energy filter. At least one does.
        penalty: λ.
    """
    chex.assert_equal_shape([scores, energies])
    penalized_scores = scores - penalty * energies
    eligible = compute_keep_mask(energies, keep) & ~jnp.isnan(penalized_scores)
    return jnp.where(eligible, penalized_scores, -jnp.inf).argmax(-1)
