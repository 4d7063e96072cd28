"""Compares the outputs and times of exjax and a PyTorch baseline."""

import timeit
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from torch_exdm import to_tensor

from exjax.agents.base import Agent
from exjax.data.buffer import Buffer
from exjax.utils.backend import count_cores, is_cpu_backend

DEVICE = "cpu" if is_cpu_backend() else "cuda"
torch.set_float32_matmul_precision("highest")  # As exjax does by default.


def convert_batch(batch: Any) -> list[torch.Tensor]:
    fields = batch.obs, batch.action, batch.next_obs, batch.discount, batch.reward
    return [to_tensor(field).to(DEVICE) for field in fields]


def compute_output_gap(
    agent: Agent, state: Any, buffer: Buffer, cls: type, update_baseline: Callable[[Any, Any], Any]
) -> float:
    """The largest relative gap in a loss or reward over three updates, given the same samples."""
    samples: list[np.ndarray] = []

    def wrap_sampler(sampler: Callable[..., Any]) -> Callable[..., Any]:
        def record_sample(key: Any, shape: tuple[int, ...] = (), *initializer_options: Any) -> Any:
            sampled = sampler(key, shape, *initializer_options)
            samples.extend([] if initializer_options else [sampled])
            return sampled

        return record_sample

    def replay_sample(shape: tuple[int, ...], device: str) -> torch.Tensor:
        return to_tensor(samples.pop(0)).reshape(shape).to(device)

    @jax.jit
    def update(state: Any, key: Any) -> Any:
        batch = agent.sample(buffer, key)
        patches = {name: wrap_sampler(getattr(jax.random, name)) for name in ("uniform", "normal")}
        with mock.patch.multiple(jax.random, **patches):
            return *agent.update(state, batch, key), batch, [samples.pop(0) for _ in samples[:]]

    baseline = cls(agent, state, DEVICE, SimpleNamespace(rand=replay_sample, randn=replay_sample))
    gaps = []
    with jax.default_matmul_precision("highest"):
        for step in range(3):
            state, exjax_metrics, batch, sampled = update(state, jax.random.key(step))
            samples += sampled
            torch_metrics = update_baseline(baseline, batch)
            gaps += [
                abs(float(exjax_metrics[k]) - float(v)) / (1 + abs(float(v)))
                for k, v in torch_metrics.items()
            ]
    return max(gaps)


def format_output_gap(gap: float) -> str:
    return f"output gap {gap:.0e}" + ("" if gap < 1e-3 else ": NOT THE SAME WORK")


def record_cuda_graph[Result](work: Callable[[], Result]) -> Callable[[], Result]:
    """Records `work` as a CUDA graph. Each call replays it and returns the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Capture needs the optimizer state to exist already.
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = work()

    def replay_graph() -> Result:
        graph.replay()
        return outputs

    return replay_graph


def make_variants[Result](work: Callable[[], Result]) -> dict[str, Callable[[], Result]]:
    """Each way to run a baseline on this device, by name."""
    if is_cpu_backend():
        select_thread_count(work)
        return {"PyTorch": work}
    return {"PyTorch": work, "PyTorch, CUDA graph": record_cuda_graph(work)}


def select_thread_count(work: Callable[[], Any]) -> None:
    def time_work(threads: int) -> float:
        torch.set_num_threads(threads)
        calls, total = timeit.Timer(work).autorange()
        return total / calls

    work()
    torch.set_num_threads(min({1, count_cores()}, key=time_work))
