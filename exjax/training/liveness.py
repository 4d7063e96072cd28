"""The peak size of a program's intermediate arrays, by liveness analysis of its jaxpr."""

import collections
import functools
from collections.abc import Container, Iterator
from typing import Any

from jax.extend.core import Var, jaxprs_in_params

from exjax.utils.tree_utils import count_bytes

#: XLA allocates no array for these.
VIEWS = frozenset(("broadcast_in_dim", "reshape", "squeeze", "slice", "iota", "stop_gradient"))
#: Nor for these, if it can fuse them into their only consumer.
ELEMENTWISE = frozenset((
    "abs", "add", "add_any", "and", "convert_element_type", "div", "eq", "exp", "ge", "gt",
    "integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not",
    "or", "rsqrt", "select_n", "sqrt", "square", "sub", "tanh",
))  # fmt: skip
#: These read their operands from memory.
UNFUSED = frozenset(("dot_general", "conv_general_dilated", "sort", "top_k"))


def estimate_peak_bytes(program: Any, in_place_shapes: Container[tuple[int, ...]]) -> int:
    """Arrays with `in_place_shapes` are updates of a donated input, and are not counted."""

    def get_variable_bytes(variable: Any) -> int:
        is_counted = hasattr(variable.aval, "shape") and variable.aval.shape not in in_place_shapes
        return count_bytes(variable.aval) if is_counted else 0

    @functools.cache
    def compute_peak_bytes(jaxpr: Any) -> int:
        first_use, last_use = _find_lifetimes(jaxpr)
        changes = [0] * (len(jaxpr.eqns) + 2)
        for variable, index in first_use.items():
            changes[index] += get_variable_bytes(variable)
            changes[last_use[variable] + 1] -= get_variable_bytes(variable)
        peak_bytes = live_bytes = 0
        for equation, change in zip(jaxpr.eqns, changes, strict=False):
            nested_bytes = max(
                map(compute_peak_bytes, jaxprs_in_params(equation.params)), default=0
            )
            peak_bytes = max(peak_bytes, live_bytes + max(change, nested_bytes))
            live_bytes += change
        return peak_bytes

    return compute_peak_bytes(program)


def iterate_arrays(jaxpr: Any) -> Iterator[Any]:
    """Yields the abstract value of each array that `jaxpr` or a nested jaxpr computes."""
    for equation in jaxpr.eqns:
        yield from (result.aval for result in equation.outvars if hasattr(result.aval, "shape"))
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_arrays(inner)


def _find_lifetimes(jaxpr: Any) -> tuple[dict[Any, int], dict[Any, int]]:
    """For each allocated array, the indices of the equations that write it and last read it."""
    consumers = collections.defaultdict(list)
    for index, equation in enumerate(jaxpr.eqns):
        for variable in {x for x in equation.invars if isinstance(x, Var)}:
            consumers[variable].append(index)
    outputs = {x for x in jaxpr.outvars if isinstance(x, Var)}
    first_use, last_use = {}, {}
    read_until: dict[int, int] = {}  # A fused equation reads its operands when its consumer does.
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        read_until[index] = index
        for variable in equation.outvars:
            readers = consumers[variable]
            end = max((read_until[reader] for reader in readers), default=index)
            if variable not in outputs and _is_fused(equation, [jaxpr.eqns[i] for i in readers]):
                read_until[index] = end
            else:
                first_use[variable] = index
                last_use[variable] = len(jaxpr.eqns) if variable in outputs else end
    return first_use, last_use


def _is_fused(equation: Any, consumers: list[Any]) -> bool:
    name = equation.primitive.name
    if name in ELEMENTWISE:
        return len(consumers) == 1 and consumers[0].primitive.name not in UNFUSED
    return name in VIEWS
