"""Small operations on trees of arrays."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from exjax.types import Array, PyTree


def select_tree(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stack_trees(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def index_tree(tree: PyTree, index: int | Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def is_all_finite(tree: PyTree) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in floats], bool))


def count_bytes(tree: PyTree) -> int:
    """Returns the total size of the leaves, which may be arrays or `jax.ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def make_zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


@custom_vmap
def reduce_any_across_vmap(flags: Array) -> Array:
    """Returns `flags.any()`, reduced over mapped axes too.

    Under `vmap`, a `cond` whose predicate differs between seeds would execute both branches.
    """
    return flags.any()


@reduce_any_across_vmap.def_vmap
def _reduce_any_batching_rule(
    axis_size: int, in_batched: list[bool], flags: Array
) -> tuple[Array, bool]:
    return reduce_any_across_vmap(flags), False
