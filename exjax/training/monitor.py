"""Progress and cancellation of an evaluation that runs inside a compiled program."""

import itertools
import weakref

import numpy as np

from exjax.envs.host_callbacks import call_on_host
from exjax.types import Array

_MONITORS: weakref.WeakValueDictionary[int, EvaluationMonitor] = weakref.WeakValueDictionary()
_IDS = itertools.count()


class EvaluationMonitor:
    """Programs are shared among threads, so each call names its monitor by `id`."""

    def __init__(self) -> None:
        self.id = next(_IDS)
        self.step_count = 0  # Environment steps of the current evaluation.
        self.is_cancelled = False
        _MONITORS[self.id] = self


def check_monitor(monitor_id: Array, live_count: Array) -> Array:
    """Adds `live_count` steps to the monitor, and returns whether it is cancelled."""

    def report_steps(ids: np.ndarray, live_counts: np.ndarray) -> list[np.ndarray]:
        monitor = _MONITORS[int(ids[0])]
        monitor.step_count += int(live_counts.sum())
        return [np.full(len(ids), monitor.is_cancelled)]

    return call_on_host(report_steps, [np.False_], monitor_id, live_count)[0]
