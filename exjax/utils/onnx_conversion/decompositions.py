"""JAX primitives that ONNX lacks, as JAX functions of simpler ones and their parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Giles (2010), "Approximating the erfinv function", as in XLA. The highest power is first.
# fmt: off
_ERF_INV_CENTER = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)
_ERF_INV_TAIL = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)
# fmt: on


def _compute_erf_inv(x: Array, **_: Any) -> Array:
    w = -jnp.log((1 - x) * (1 + x))
    center = _evaluate_polynomial(_ERF_INV_CENTER, w - 2.5)
    return x * jnp.where(w < 5, center, _evaluate_polynomial(_ERF_INV_TAIL, jnp.sqrt(w) - 3))


def _evaluate_polynomial(coefficients: tuple[Any, ...], x: Array) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _compute_dynamic_slice(operand: Array, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    axes = tuple(range(operand.ndim))
    dimensions = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(operand, jnp.stack(starts), dimensions, slice_sizes, mode="clip")


def _compute_integer_power(x: Array, y: int) -> Array:
    power = jnp.ones_like(x) if y == 0 else x
    for _ in range(abs(y) - 1):
        power *= x
    return power if y >= 0 else 1 / power


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "dynamic_slice": _compute_dynamic_slice,
    "erf_inv": _compute_erf_inv,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "integer_pow": _compute_integer_power,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "ne": lambda x, y: ~(x == y),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}
