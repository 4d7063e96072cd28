"""A group of seeds that one compiled program trains in lockstep."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from exjax.data.buffer import Buffer
from exjax.networks.model import remove_optimizer_state
from exjax.runs import reward_checks
from exjax.runs.run import Run
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.runs.storage.loop_state import load_state
from exjax.runs.storage.metrics_logger import Row
from exjax.training.compilation import get_compiled_loop
from exjax.training.devices import select_device
from exjax.training.loop import LoopState, MetricAccumulator
from exjax.training.monitor import EvaluationMonitor
from exjax.training.schedule import LogSchedule
from exjax.utils.tree_utils import index_tree

CHUNK_SECONDS = 1.0  # The target duration of a chunk, which bounds the latency of a signal.
#: The maximum fraction of wall time spent on saving, unless `save_seconds` is 0.
MAX_SAVE_TIME_FRACTION = 1 / 30


class Replica(NamedTuple):
    run: Run
    seed: int

    def get_group_key(self) -> tuple[Any, ...]:
        """Returns a key that is equal for replicas that can share a group."""
        experiment, data = self.run.experiment, self.run.data.get(self.seed)
        run_config = dataclasses.replace(experiment.run_config, seeds=(0,), label=None)
        return (
            experiment.loop,
            jax.tree.structure(experiment.agent),
            run_config,
            self.run.saved_steps[self.seed],
            data and (data.checksum, data.annotations_checksum),
        )


class ReplicaGroup:
    """`train_chunk` does no file I/O, so any thread may call it, unlike the other methods."""

    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        self.loop, structure, self.run_config, self.step, _ = replicas[0].get_group_key()
        data = replicas[0].run.data.get(replicas[0].seed)
        self._data = data and data.dataset
        run_config = self.run_config
        self.program = get_compiled_loop(
            self.loop, structure, len(replicas), run_config.eval_episodes, run_config.precision
        )
        self._layout = self.program.layout
        self.shapes = replicas[0].run.experiment.shapes
        self.memory_bytes = (
            sum(replica.run.seed_bytes for replica in replicas) // jax.local_device_count()
        )
        self.latest_row: Row = {}
        self.last_chunk_steps = 0
        self._state: Any = None
        self._device: Any = None
        self._start_pools: Any = None
        self.monitor = EvaluationMonitor()
        self._schedule = LogSchedule(
            run_config.steps,
            self.loop.steps_per_iteration,
            run_config.log_every,
            run_config.eval_every,
        )
        self._snapshots: list[Any] = []
        self._replays: list[Buffer | None] = []
        self._reward_failures: list[str | None] = []
        self._rows: list[Row] = []
        self._saved_step, self._chunk_iterations = self.step, 1

    @property
    def is_done(self) -> bool:
        is_finished = self.step >= self.run_config.steps and not self.monitor.is_cancelled
        return is_finished or not self._list_active_replicas()

    def restore_state(self) -> None:
        self._next_save_time = time.monotonic() + self.run_config.save_seconds
        self._agents = self._layout.stack_replicas(
            [run.experiment.agent for run, _ in self.replicas]
        )
        if self.step:
            stores = [run.directory.get_checkpoints(seed) for run, seed in self.replicas]
            self._state = self._layout.stack_replicas(
                [self._load_replica_state(index, store) for index, store in enumerate(stores)]
            )
        else:
            self._snapshots = [
                run.pretrained and run.pretrained.load(seed) for run, seed in self.replicas
            ]
            self._replays = [
                run.pretrained.load_replay(seed, run.experiment) if run.pretrained else None
                for run, seed in self.replicas
            ]

    def train_chunk(self, worker_index: int) -> None:
        """Trains for about `CHUNK_SECONDS`, or up to the next log row."""
        self._move_to_device(select_device(self.shapes.agent, worker_index))
        steps_per_iteration, warmup = self.loop.steps_per_iteration, self.loop.warmup_iterations
        next_row_step, evaluates = self._schedule.get_next_row(self.step)
        start = self.step // steps_per_iteration
        snapshots = [step for step in self.run_config.snapshot_steps if step > self.step]
        stop = min(
            start + self._chunk_iterations, min([next_row_step, *snapshots]) // steps_per_iteration
        )
        stop = min(stop, warmup) if start < warmup else stop
        if period := self.loop.start_pool_period:
            stop = min(stop, (start // period + 1) * period)
            if self._start_pools is None or start % period == 0:
                pools = self.program.sample_starts(self._device, self._state.key, start)
                self._start_pools = self._layout.move_to_devices(pools, self._device)

        start_time = time.monotonic()
        self._state, is_finite = self.program.advance(
            self._device, self._agents, self._state, start, stop, self._data, self._start_pools
        )
        self._is_finite = np.atleast_1d(is_finite)
        target_iterations = int(
            (stop - start) * CHUNK_SECONDS / (time.monotonic() - start_time + 1e-6)
        )
        # Iterations cost far more once updates begin.
        self._chunk_iterations = (
            1 if stop == warmup else max(min(target_iterations, 8 * self._chunk_iterations), 1)
        )

        self.step = stop * steps_per_iteration
        self.last_chunk_steps = (stop - start) * steps_per_iteration
        self._reward_failures = reward_checks.find_training_failures(
            self.loop.env, self._state, len(self.replicas), self.step
        )
        if self.step == next_row_step:
            self._rows = self._collect_rows(evaluates)

    def record_chunk(self) -> None:
        """Logs the rows of the last chunk, and saves the snapshots and checkpoints that are due."""
        if self.monitor.is_cancelled:  # This step has no row, so it must not become a checkpoint.
            return
        for index, (run, seed) in self._list_active_replicas():
            if failure := self._find_failure(index):
                run.failed[seed] = failure
            elif self._rows:
                self.latest_row = self._rows[index]
                run.logger.write_row(seed, self.step, self.latest_row)
        self._rows = []
        if self.step in self.run_config.snapshot_steps:
            for index, (run, seed) in self._list_active_replicas():
                parameters = remove_optimizer_state(
                    self._layout.get_replica(self._state.agent, index)
                )
                run.directory.get_snapshots(seed).save(self.step, parameters)
        if self.is_done or time.monotonic() >= self._next_save_time:
            self.save_checkpoints()

    def save_checkpoints(self) -> None:
        if self.step == self._saved_step or self.monitor.is_cancelled:
            return
        start_time = time.monotonic()
        for index, (run, seed) in self._list_active_replicas():
            state: LoopState = self._layout.get_replica(self._state, index)
            run.logger.flush(seed)
            checkpoints = run.directory.get_checkpoints(seed)
            checkpoints.save(
                self.step, state.replace(buffer=state.buffer and state.buffer.trim_unwritten_rows())
            )
            checkpoints.remove_earlier_steps(self.step)
            run.saved_steps[seed] = self.step
        self._saved_step, now = self.step, time.monotonic()
        interval = self.run_config.save_seconds and max(
            self.run_config.save_seconds, (now - start_time) / MAX_SAVE_TIME_FRACTION
        )
        self._next_save_time = now + interval

    def mark_failed(self, reason: str) -> None:
        for _, (run, seed) in self._list_active_replicas():
            run.failed[seed] = reason

    def release_resources(self) -> None:
        if self._state is not None and self._state.rollout_states:
            self.loop.env.release_states(self._state.rollout_states.env_state)
        self._state = self._data = None
        for run, seed in self.replicas:
            run.logger.close_seed(seed)

    def _move_to_device(self, device: Any) -> None:
        if device is not self._device:  # Copied via the host, so CPU devices share one copy.
            data = jax.tree.map(np.asarray, self._data)
            self._data = self._layout.move_to_devices(data, device, shared=True)
        if self._state is None:
            self._state = self._layout.stack_replicas(
                [self._create_initial_state(device, index) for index in range(len(self.replicas))]
            )
            self._snapshots, self._replays = [], []
        if device is not self._device:
            self._agents, self._state = self._layout.move_to_devices(
                (self._agents, self._state), device
            )
            self._device, self._start_pools = device, None

    def _load_replica_state(self, index: int, checkpoints: CheckpointStore) -> LoopState:
        with jax.default_device(self._layout.get_device(index, None)):
            return load_state(checkpoints, self.step, self.shapes, self.loop.env)

    def _create_initial_state(self, device: Any, index: int) -> LoopState:
        (run, seed), snapshot = self.replicas[index], self._snapshots[index]
        agent, device = run.experiment.agent, self._layout.get_device(index, device)
        state = self.program.init(device, agent, seed, jax.device_put(self._data, device))
        if snapshot is None:
            return state
        snapshot, replay = jax.device_put((snapshot, self._replays[index]), device)
        return self.program.inherit(device, agent, state, snapshot, replay)

    def _list_active_replicas(self) -> list[tuple[int, Replica]]:
        return [
            (index, replica)
            for index, replica in enumerate(self.replicas)
            if replica.seed not in replica.run.failed
        ]

    def _find_failure(self, index: int) -> str | None:
        if failure := self._reward_failures[index]:
            return failure
        if self._is_finite[index] and not self._rows:
            return None
        buffer = self._state.buffer
        if buffer and not self._layout.get_replica(buffer.step_count, index).any():
            return f"the environment gave NaN or infinity at all of its first {self.step} steps"
        if not self._is_finite[index]:
            return f"training diverged to NaN or infinity by step {self.step}"
        return None

    def _collect_rows(self, evaluate: bool) -> list[Row]:
        state, scores = self._state, {}
        if evaluate:
            scores = self.program.evaluate(
                self._device, self._agents, state.agent, state.key, self._data, self.monitor.id
            )
        host_values = jax.device_get((state.metric_accumulator, state.visits, scores))
        self.monitor.step_count = 0
        zero_accumulator = jax.tree.map(np.zeros_like, host_values[0])
        self._state = state.replace(
            metric_accumulator=self._layout.move_to_devices(zero_accumulator, self._device)
        )
        count = len(self.replicas)
        replicas = (
            [index_tree(host_values, i) for i in range(count)] if count > 1 else [host_values]
        )
        for index, (*_, replica_scores) in enumerate(replicas):
            # A diverged policy's episodes are unstable, so it is never blamed on the reward.
            failure = reward_checks.find_evaluation_failure(self.loop.env, replica_scores)
            self._reward_failures[index] = self._reward_failures[index] or failure
        return [self._make_row(*values) for values in replicas]

    def _make_row(
        self, metric_accumulator: MetricAccumulator, visits: Any, scores: dict[str, Any]
    ) -> Row:
        """Omits NaN, which marks a metric that has no value at this step."""
        with np.errstate(invalid="ignore"):
            row = scores | self.loop.compute_log_metrics(metric_accumulator, visits)
        return {name: float(value) for name, value in row.items() if not np.isnan(value)}
