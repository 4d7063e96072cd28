"""The matrix products of a program that was compiled for a CPU, to be timed alone."""

import collections
import math
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, int, int, int]  # Batch, rows, inner size, columns.


def count_products(program: Any, *arguments: Any) -> collections.Counter[Shape]:
    """How often each runs in one call."""
    hlo = program.as_text()
    bodies = dict(re.findall(r"^%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    lines = dict(re.findall(r"%(\S+) = (.*)", hlo))
    result: collections.Counter[Shape] = collections.Counter()
    for name, times in _count_executions(program, arguments).items():
        fused = re.search(r" fusion\(.*calls=%([\w.-]+)", lines[name])
        for line in bodies[fused[1]].splitlines() if fused else [lines[name]]:
            if operands := re.search(r" dot\(%(\S+), %(\S+)\)", line):
                sizes = (
                    _parse_integers(re.findall(r"\[.*?\]", lines[x])[0]) for x in operands.groups()
                )
                result[_parse_shape(line, *sizes)] += times
    return result


def _count_executions(program: Any, arguments: tuple[Any, ...]) -> collections.Counter[str]:
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(program(*arguments))
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    return collections.Counter(event.name for event in events if "hlo_op" in dict(event.stats))


def _parse_integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _parse_shape(line: str, left: list[int], right: list[int]) -> Shape:
    batch, inner = (
        math.prod(left[axis] for axis in _parse_integers("".join(re.findall(rf"{kind}=\S*", line))))
        for kind in ("lhs_batch_dims", "lhs_contracting_dims")
    )
    return batch, math.prod(left) // (batch * inner), inner, math.prod(right) // (batch * inner)


def make_calls(products: Mapping[Shape, int], repeats: int) -> dict[int, Callable[[], Any]]:
    """By how often they run, a call that does each of those products `repeats` times."""
    rng, by_times = np.random.default_rng(0), collections.defaultdict(list)
    for (batch, rows, inner, columns), times in products.items():
        lead = (batch,) if batch > 1 else ()
        shapes = (*lead, rows, inner), (*lead, inner, columns)
        by_times[times].append([jnp.float32(rng.normal(size=shape)) for shape in shapes])

    @jax.jit
    def run_products(pairs: Any) -> Any:
        def run_once(carry: Any, _: None) -> Any:
            operands = jax.lax.optimization_barrier(carry)[0]
            return (operands, [a @ b for a, b in operands]), None

        results = [jnp.zeros((*a.shape[:-1], b.shape[-1])) for a, b in pairs]
        return jax.lax.scan(run_once, (pairs, results), length=repeats)[0][1]

    def make_call(pairs: Any) -> Callable[[], Any]:
        return lambda: jax.block_until_ready(run_products(pairs))

    return {times: make_call(pairs) for times, pairs in by_times.items()}
