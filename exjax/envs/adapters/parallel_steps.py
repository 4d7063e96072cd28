"""Steps host instances on all cores where that is measurably faster."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from exjax.utils.backend import count_cores

#: Out of every `TRIAL_PERIOD` batches, each mode is timed on `TRIAL_LENGTH`.
TRIAL_PERIOD, TRIAL_LENGTH = 1000, 5
#: Waking a thread takes longer than it could save in a batch of less than this duration.
MIN_BATCH_SECONDS = 3e-4
#: Threads are used if they take at most this fraction of the serial time.
MAX_THREADED_TIME_RATIO = 0.85


@dataclasses.dataclass
class _Trial:
    batch_count: int = 0
    uses_threads: bool = False
    serial_seconds: list[float] = dataclasses.field(default_factory=list)
    threaded_seconds: list[float] = dataclasses.field(default_factory=list)


class BatchStepper:
    """Threads help only if `step` releases the GIL and cores are free, so both modes are timed."""

    def __init__(self) -> None:
        self._trials: dict[int, _Trial] = {}  # By the base-2 logarithm of the batch size.

    def step(self, instances: Sequence[Any], actions: Sequence[Any]) -> list[Any]:
        """Returns the result of each instance's `step`, in order."""
        if len(instances) == 1:
            return [instances[0].step(actions[0])]
        trial = self._trials.get(size_class := len(instances).bit_length())
        if trial is None or trial.batch_count >= TRIAL_PERIOD:
            trial = self._trials[size_class] = _Trial()
        trial.batch_count += 1
        if len(trial.serial_seconds) < TRIAL_LENGTH:
            step, durations = _step_serially, trial.serial_seconds
        elif (
            len(trial.threaded_seconds) < TRIAL_LENGTH
            and min(trial.serial_seconds) * len(instances) >= MIN_BATCH_SECONDS
        ):
            step, durations = _step_in_threads, trial.threaded_seconds
        else:
            return (_step_in_threads if trial.uses_threads else _step_serially)(instances, actions)
        start_time = time.perf_counter()
        results = step(instances, actions)
        durations.append((time.perf_counter() - start_time) / len(instances))
        if trial.threaded_seconds:  # Minima, since preemption only adds time.
            limit = MAX_THREADED_TIME_RATIO * min(trial.serial_seconds)
            trial.uses_threads = min(trial.threaded_seconds) <= limit
        return results


def _step_serially(instances: Sequence[Any], actions: Sequence[Any]) -> list[Any]:
    return [instance.step(actions[index]) for index, instance in enumerate(instances)]


def _step_in_threads(instances: Sequence[Any], actions: Sequence[Any]) -> list[Any]:
    size = -(-len(instances) // count_cores())
    futures = [
        _get_executor().submit(_step_serially, instances[i : i + size], actions[i : i + size])
        for i in range(size, len(instances), size)
    ]
    try:
        results = _step_serially(instances[:size], actions[:size])
    finally:
        wait(futures)  # After an error, the caller releases all instances.
    return results + [result for future in futures for result in future.result()]


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores(), thread_name_prefix="exjax-step")
