"""Dependency analysis of traced functions."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr


def trace_without_dead_code(function: Callable[..., Any], *arguments: Any) -> Jaxpr:
    return dce_jaxpr(jax.make_jaxpr(function)(*arguments), True, instantiate=True)[0]


def find_used_inputs(function: Callable[..., Any], *arguments: Any) -> list[bool]:
    """Returns whether the result of `function` depends on each leaf of `arguments`."""
    return dce_jaxpr(jax.make_jaxpr(function)(*arguments), True)[1]
