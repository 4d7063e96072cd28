"""One-sided SOAP (Vyas et al., 2025): Adam in the eigenbasis of each layer's inputs.

A layer's inputs are strongly correlated, which Adam's scale for each weight cannot undo.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from exjax.types import Array, PyTree
from exjax.utils.backend import serialize_vmap_on_cpu
from exjax.utils.tree_utils import reduce_any_across_vmap

#: Updates per sample of the gradient's covariance, and per eigendecomposition of it.
COVARIANCE_PERIOD, BASIS_PERIOD = 4, 100
COVARIANCE_RATE = 0.05
#: A layer with more inputs is not rotated, since the cost grows with the cube of their number.
MAX_INPUT_SIZE = 512

_ADAM = optax.scale_by_adam(b2=0.99)


class SOAPState(NamedTuple):
    """Each tree has the structure of the parameters. The matrices are None without a rotation."""

    count: Array  # type: ignore[assignment]
    mu: PyTree  # Adam's moments, in the rotated coordinates.
    nu: PyTree
    covariance: PyTree  # The moving average of G·Gᵀ, [inputs, inputs].
    basis: PyTree  # Its eigenvectors, as columns.


def scale_by_soap() -> optax.GradientTransformation:
    """Returns SOAP's direction, without a learning rate. It is Adam's for all but matrices."""
    return optax.GradientTransformation(_init_state, _compute_direction)  # type: ignore[arg-type]


def _init_state(params: PyTree) -> SOAPState:
    basis = jax.tree.map(
        lambda x: jnp.eye(len(x)) if x.ndim == 2 and len(x) <= MAX_INPUT_SIZE else None, params
    )
    mu, nu, covariance = map(optax.tree.zeros_like, (params, params, basis))
    return SOAPState(jnp.int32(0), mu, nu, covariance, basis)


def _compute_direction(
    gradient: PyTree, state: SOAPState, params: PyTree = None
) -> tuple[PyTree, SOAPState]:
    def is_due(period: int) -> Array:
        return reduce_any_across_vmap(state.count % period == period - 1)

    covariance = jax.lax.cond(
        is_due(COVARIANCE_PERIOD),
        lambda: jax.tree.map(_update_covariance, gradient, state.covariance),
        lambda: state.covariance,
    )
    mu, nu, basis = jax.lax.cond(
        is_due(BASIS_PERIOD),
        lambda: _update_basis(state, covariance),
        lambda: (state.mu, state.nu, state.basis),
    )
    adam: Any = optax.ScaleByAdamState(state.count, mu, nu)
    direction, adam = _ADAM.update(_apply_rotation(gradient, basis), adam)
    direction = _apply_rotation(direction, jax.tree.map(jnp.transpose, basis))
    return direction, SOAPState(adam.count, adam.mu, adam.nu, covariance, basis)


def _update_covariance(gradient: Array, covariance: Array | None) -> Array | None:
    if covariance is None:
        return None
    return covariance + COVARIANCE_RATE * (gradient @ gradient.T - covariance)


def _update_basis(state: SOAPState, covariance: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    """Returns Adam's two moments in the eigenbasis of `covariance`, and that basis."""
    # Batched LAPACK calls can deadlock a CPU.
    basis = jax.tree.map(serialize_vmap_on_cpu(lambda x: jnp.linalg.eigh(x)[1]), covariance)
    change = jax.tree.map(lambda old, new: old.T @ new, state.basis, basis)
    # The variances of uncorrelated coordinates add with squared coefficients.
    return (
        _apply_rotation(state.mu, change),
        _apply_rotation(state.nu, jax.tree.map(jnp.square, change)),
        basis,
    )


def _apply_rotation(tree: PyTree, basis: PyTree) -> PyTree:
    return jax.tree.map(lambda x, q: x if q is None else q.T @ x, tree, basis)
