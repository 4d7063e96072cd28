"""Runs every benchmark, or those named, on this CPU or GPU: python benchmarks [NAME ...]"""

import importlib
import os
import sys
import time
import warnings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
os.environ.setdefault("MUJOCO_GL", "disable")

from timing import Measurement, print_machine, print_table

import exjax
from exjax.training.compilation_cache import configure_compilation_cache

DEFAULT_BENCHMARKS = (
    "exdm",
    "finetune",
    "planner",
    "sac",
    "physics",
    "pixels",
    "interfaces",
    "datasets",
)
OPTIONAL_BENCHMARKS = ("diffusion", "updates", "growth")


def format_duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def format_row(measurement: Measurement) -> list[str]:
    description, seconds, peer, peer_seconds, note = measurement
    comparison = (
        [peer, format_duration(peer_seconds), f"{peer_seconds / seconds:.2f}x"]
        if peer
        else [""] * 3
    )
    return [description, format_duration(seconds), *comparison, note]


@configure_compilation_cache()
def main(*names: str) -> None:
    if not set(names) <= {*DEFAULT_BENCHMARKS, *OPTIONAL_BENCHMARKS}:
        raise SystemExit(f"choose from: {' '.join(DEFAULT_BENCHMARKS + OPTIONAL_BENCHMARKS)}")
    print_machine()
    rows, start_time = [], time.monotonic()
    for name in names or DEFAULT_BENCHMARKS:
        print(f"{time.monotonic() - start_time:.0f} s: timing {name}", file=sys.stderr, flush=True)
        try:
            run_benchmark = importlib.import_module(name).run_benchmark
            with warnings.catch_warnings(action="ignore"):  # Printing them would slow a peer down.
                rows += map(format_row, run_benchmark())
        except (ImportError, exjax.InputError) as error:
            rows.append([name, *[""] * 4, f"not run: {error}"])
    print(f"{time.monotonic() - start_time:.0f} s in all", file=sys.stderr)
    print_table("", ["", "exjax", "beside", "its time", "ratio", ""], *rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
