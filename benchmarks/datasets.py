"""Time and memory of loading a D4RL file of maze2d's sizes."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import jax
import numpy as np
import psutil
from timing import Measurement

from exjax.runs.datasets import load_dataset


def write_dataset(path: Path, rows: int) -> None:
    step = np.arange(rows)
    obs = np.sin(np.outer(step, [1e-3, 2e-3, 3e-3, 4e-3]), dtype=np.float32)
    with h5py.File(path, "w") as file:
        file.update(observations=obs, actions=obs[:, :2], rewards=obs[:, 0])
        file.update(terminals=step < 0, timeouts=step % 1000 == 999)


def measure_load(path: Path) -> tuple[float, int]:
    """Seconds, and the most by which the process grew."""
    jax.numpy.zeros(1)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def record_memory() -> None:
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=record_memory).start()
    start_time = time.perf_counter()
    buffer = jax.block_until_ready(load_dataset(path))
    seconds = time.perf_counter() - start_time
    sizes.append(process.memory_info().rss)
    done.set()
    del buffer
    return seconds, max(sizes) - sizes[0]


def run_benchmark() -> Iterator[Measurement]:
    for rows in (10**6, 10**7):
        with (
            tempfile.TemporaryDirectory() as directory,
            multiprocessing.get_context("spawn").Pool(1) as pool,
        ):
            write_dataset(path := Path(directory, "data.h5"), rows)
            size, (seconds, peak) = path.stat().st_size, pool.apply(measure_load, [path])
        note = f"peak {peak / size:.2f}x the file's {size / 1e6:.0f} MB"
        yield Measurement(f"exjax.load_dataset, {rows:,} rows", seconds, note=note)
