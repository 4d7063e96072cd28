"""The host loop, which trains the pending seeds of runs, and logs and saves between chunks."""

import collections
import contextlib
import dataclasses
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
from tqdm.auto import tqdm

from exjax.data.buffer import Buffer
from exjax.errors import TrainingInterrupted
from exjax.runs import distributed
from exjax.runs.replica_group import Replica, ReplicaGroup
from exjax.runs.run import Run
from exjax.training import memory_estimate
from exjax.training.compilation_cache import configure_compilation_cache
from exjax.utils.backend import count_cores, uses_thread_per_seed

#: Moving a group to another worker copies its state, so a time slice spans several chunks.
TIME_SLICE_SECONDS = 4.0
#: After a signal, an evaluation has at least this long to finish before it is cancelled.
POLL_SECONDS = 3.0


def train_runs(
    runs: Sequence[Run],
    progress: bool,
    on_finish: Callable[[Run], None],
    on_error: Callable[[ReplicaGroup | Run, Exception], None] | None = None,
) -> None:
    """Trains `runs` to completion. An error stops all of them, unless `on_error` is given."""

    @contextlib.contextmanager
    def handle_errors(source: ReplicaGroup | Run) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if on_error is None:
                raise
            on_error(source, error)

    def finish_if_done(run: Run) -> None:
        if not run.pending and run.directory.read_summary() is None:
            with handle_errors(run):
                run.write_summary()  # First, so that it exists even if a figure fails.
                on_finish(run)
            run.data.clear()

    with configure_compilation_cache(), contextlib.ExitStack() as stack:
        open_runs = []
        buffer_cache: weakref.WeakValueDictionary[Any, Buffer] = weakref.WeakValueDictionary()
        for run in runs:
            with handle_errors(run):
                stack.enter_context(run.experiment.env.open_resources())
                stack.enter_context(run.open_directory(buffer_cache))
                open_runs.append(run)
        memory_budget = memory_estimate.get_available_bytes()
        groups = _create_groups(open_runs, memory_budget)
        progress_bar = tqdm(
            total=sum(group.run_config.steps * len(group.replicas) for group in groups),
            initial=sum(group.step * len(group.replicas) for group in groups),
            unit="step",
            unit_scale=True,
            mininterval=0.2 if sys.stderr.isatty() else 5,
            disable=not (progress and groups),
        )
        with distributed.synchronize_processes(), progress_bar, _record_signals() as signals:
            _Scheduler(
                collections.deque(groups),
                memory_budget,
                progress_bar,
                handle_errors,
                finish_if_done,
            ).train_groups(signals)
        for run in open_runs:
            run.merge_process_progress()
            if distributed.is_primary_process():
                finish_if_done(run)
        if received := max(distributed.gather_from_processes(signals)):
            raise TrainingInterrupted(received[0])


@dataclasses.dataclass
class _Scheduler:
    """On a CPU each core trains its own group, which is faster than sharing one among them."""

    waiting: collections.deque[ReplicaGroup]
    memory_budget: int
    progress_bar: tqdm
    handle_errors: Callable[[ReplicaGroup], contextlib.AbstractContextManager[None]]
    finish_if_done: Callable[[Run], None]

    def __post_init__(self) -> None:
        self.worker_count = count_cores() if uses_thread_per_seed() else 1
        self.ready: collections.deque[ReplicaGroup] = collections.deque()
        self.running: dict[Future[None], tuple[ReplicaGroup, int]] = {}
        self.idle_workers = list(reversed(range(self.worker_count)))
        self.slice_deadlines: dict[ReplicaGroup, float] = {}

    def train_groups(self, signals: list[int]) -> None:
        with ThreadPoolExecutor(self.worker_count) as pool:
            while self.running or (not signals and (self.waiting or self.ready)):
                if not signals:
                    self._start_waiting_groups()
                while not signals and self.ready and self.idle_workers:
                    group, worker_index = self.ready.popleft(), self.idle_workers.pop()
                    self.slice_deadlines.setdefault(group, time.monotonic() + TIME_SLICE_SECONDS)
                    self.running[pool.submit(group.train_chunk, worker_index)] = group, worker_index
                is_stopping = bool(signals)
                completed = wait(self.running, POLL_SECONDS, FIRST_COMPLETED).done
                for future in completed:
                    self._collect_chunk(future, *self.running.pop(future))
                if not completed:
                    self._check_evaluations(cancel=is_stopping)
        for group in self.ready:
            group.save_checkpoints()

    def _check_evaluations(self, cancel: bool) -> None:
        """Shows evaluation progress. A cancelled group resumes from its last checkpoint."""
        monitors = [group.monitor for group, _ in self.running.values() if group.monitor.step_count]
        for monitor in monitors:
            monitor.is_cancelled |= cancel
        if step_count := sum(monitor.step_count for monitor in monitors):
            self.progress_bar.set_postfix_str(f"evaluating: {step_count:,} steps")

    def _start_waiting_groups(self) -> None:
        """Keeps each worker busy. The last groups are time-sliced, so that they end together."""
        while self.waiting:
            active = [*self.ready, *(group for group, _ in self.running.values())]
            is_needed = (
                len(active) < self.worker_count
                or len(active) + len(self.waiting) < 2 * self.worker_count
            )
            fits_in_memory = (
                sum(group.memory_bytes for group in [*active, self.waiting[0]])
                <= self.memory_budget
            )
            if active and not (is_needed and fits_in_memory):
                return
            group = self.waiting.popleft()
            with self.handle_errors(group):
                group.restore_state()
            self._schedule_group(group)

    def _collect_chunk(self, future: Future[None], group: ReplicaGroup, worker_index: int) -> None:
        self.idle_workers.append(worker_index)
        with self.handle_errors(group):
            future.result()
            group.record_chunk()
        postfix = {
            k: group.latest_row[k] for k in ("coverage", "train_return") if k in group.latest_row
        }
        self.progress_bar.set_postfix(postfix, refresh=False)
        self.progress_bar.update(group.last_chunk_steps * len(group.replicas))
        self._schedule_group(group)

    def _schedule_group(self, group: ReplicaGroup) -> None:
        if group.is_done:
            group.release_resources()
            for run, _ in group.replicas:
                self.finish_if_done(run)
        elif time.monotonic() < self.slice_deadlines.get(group, 0):
            self.ready.appendleft(group)
        else:
            self.slice_deadlines.pop(group, None)
            self.ready.append(group)


def _create_groups(runs: Sequence[Run], memory_budget: int) -> list[ReplicaGroup]:
    replicas_by_key = collections.defaultdict(list)
    for replica in distributed.select_process_shard(
        [Replica(run, seed) for run in runs for seed in run.pending]
    ):
        replicas_by_key[replica.get_group_key()].append(replica)
    groups = []
    for replicas in replicas_by_key.values():
        run = replicas[0].run
        max_group_size = max(memory_budget // run.seed_bytes, 1) * jax.local_device_count()
        size = run.run_config.group_size or (1 if uses_thread_per_seed() else max_group_size)
        groups += [ReplicaGroup(replicas[i : i + size]) for i in range(0, len(replicas), size)]
    return groups


@contextlib.contextmanager
def _record_signals() -> Iterator[list[int]]:
    """Yields a list that records SIGINT and SIGTERM. Only the main thread receives them."""
    received: list[int] = []
    previous_handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(
                number, lambda number, _: received.append(number)
            )
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
