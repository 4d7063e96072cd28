"""What XLA compiles for an H100, on any machine: python benchmarks/gpu_compile.py [CONFIG ...]

It needs `pip install "jax[cuda13]"` and no GPU. The exit status is 1 if a limit is exceeded.
"""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("MUJOCO_GL", "disable")

import jax
import numpy as np
from jax.experimental import topologies
from timing import make_experiment

from exjax.training.compilation import CompiledLoop
from exjax.utils.tree_utils import count_bytes

#: NVIDIA's figures for the H100 SXM, under the field names of XLA's GpuDeviceInfoProto.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_929_347_584,
    "cuda_compute_capability": "{ major: 9 }",
}
CONTROL_FLOW = {"CommandBuffer", "While", "Conditional", "Sequential"}


class Case(NamedTuple):
    config: str
    seed_count: int = 1
    max_update_kernels: int | None = None
    is_one_graph: bool = True


CASES = [
    Case("exdm_maze", max_update_kernels=80),
    Case("exdm_maze", seed_count=100),
    Case("tldr", max_update_kernels=150),
    Case("exdm_urlb:gpu", is_one_graph=False),
]


@dataclasses.dataclass
class Thunk:
    """One of XLA's runtime steps, with the steps nested in it."""

    kind: str
    children: list[Thunk] = dataclasses.field(default_factory=list)

    def find_loops(self) -> Iterator[Thunk]:
        """Yields the outermost loops below this thunk, in order."""
        for child in self.children:
            yield from [child] if child.kind == "While" else child.find_loops()

    def count_kernels(self) -> int:
        """Copies, loop conditions and both branches of every conditional count too."""
        own = self.kind not in CONTROL_FLOW
        return own + sum(child.count_kernels() for child in self.children)


def parse_thunks(text: str) -> Thunk:
    ancestors = [(-1, Thunk("Sequential"))]
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", text, re.MULTILINE):
        while ancestors[-1][0] >= len(indent):
            ancestors.pop()
        ancestors[-1][1].children.append(thunk := Thunk(kind))
        ancestors.append((len(indent), thunk))
    return ancestors[0][1]


def make_h100_sharding() -> jax.sharding.Sharding:
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f"gpu_device_info {{ {fields} }} platform_name: 'CUDA' "
    target += "device_description_str: 'NVIDIA H100 80GB HBM3' "
    target += "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    jax.devices()  # Registers the CUDA plugin.
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


@contextlib.contextmanager
def compile_chunk(case: Case, **options: Any) -> Iterator[tuple[Any, Thunk, int]]:
    """Yields the executable that `exjax run` would use, its thunks, and one buffer's bytes."""
    sharding = make_h100_sharding()

    def to_abstract(tree: Any, *leading_shape: int) -> Any:
        def convert_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = *leading_shape, *leaf.shape
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(convert_leaf, jax.eval_shape(lambda x: x, tree))

    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        tempfile.TemporaryDirectory() as directory,
    ):
        experiment = make_experiment(case.config, capacity=2**23)
        loop, shapes = experiment.loop, experiment.shapes
        seed_axis = (case.seed_count,) if case.seed_count > 1 else ()
        agent, state = to_abstract((experiment.agent, shapes), *seed_axis)
        starts = to_abstract(jax.eval_shape(loop.sample_starts, shapes.key, 0), *seed_axis)
        iteration = to_abstract(np.int32(0))
        program = CompiledLoop(loop, case.seed_count, 1, experiment.run_config.precision)
        lowered = program.advance.lower(agent, state, iteration, iteration, None, starts)
        if re.search(r"custom_call @\w*callback", lowered.as_text()):
            raise SystemExit(f"{case.config}: the chunk has a host callback")
        options = {"xla_dump_to": directory} | options
        executable = lowered.compile(options)
        dump = next(Path(options["xla_dump_to"]).glob("*thunk_sequence_after_thunk_passes.txt"))
        yield executable, parse_thunks(dump.read_text()), count_bytes(shapes.buffer)


def check_case(case: Case) -> bool:
    with compile_chunk(case) as (executable, root, buffer_bytes):
        # The updates are the last loop inside the loop over iterations.
        iterations = max(root.find_loops(), key=Thunk.count_kernels)
        update_kernels = [*iterations.find_loops()][-1].count_kernels()
        is_one_graph = [child.kind for child in root.children] == ["CommandBuffer"]
        temporary_bytes = executable.memory_analysis().temp_size_in_bytes / case.seed_count
    failures = [
        *["too many kernels"] * (update_kernels > (case.max_update_kernels or np.inf)),
        *["not one CUDA graph"] * (case.is_one_graph and not is_one_graph),
        *["a buffer may be copied"] * (temporary_bytes > buffer_bytes / 8),
    ]
    print(
        f"{case.config}, seeds: {case.seed_count}: {update_kernels} kernels an update and "
        f"{iterations.count_kernels() - update_kernels} a step; no host callback; "
        f"one CUDA graph: {is_one_graph}; temporary memory {temporary_bytes / 1e6:.1f} MB a seed, "
        f"buffer {buffer_bytes / 1e6:.0f} MB: {', '.join(failures) or 'ok'}",
        flush=True,
    )
    return not failures


if __name__ == "__main__":
    selected = [case for case in CASES if case.config in sys.argv[1:]] or CASES
    sys.exit(sum(not check_case(case) for case in selected) > 0)
