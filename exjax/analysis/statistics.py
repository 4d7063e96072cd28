"""Scores across tasks, with stratified bootstrap intervals (Agarwal et al., 2021).

Each statistic takes one array of normalized scores per task, with seeds on the last axis.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLE_COUNT = 2000


def compute_mean(*tasks: np.ndarray) -> np.ndarray:
    return np.mean([task.mean(-1) for task in tasks], 0)


def compute_median(*tasks: np.ndarray) -> np.ndarray:
    """Returns the median of the per-task means."""
    return np.median([task.mean(-1) for task in tasks], 0)


def compute_interquartile_mean(*tasks: np.ndarray) -> np.ndarray:
    """Returns the mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(tasks, -1), 0.25, axis=-1)


def compute_optimality_gap(*tasks: np.ndarray) -> np.ndarray:
    """Returns the mean of max(1 − score, 0)."""
    return compute_mean(*(1 - np.minimum(task, 1) for task in tasks))


STATISTICS = {
    "mean": compute_mean,
    "median": compute_median,
    "IQM": compute_interquartile_mean,
    "optimality gap": compute_optimality_gap,
}


class BootstrapEstimate(NamedTuple):
    value: float
    low: float | None  # The 95% interval, if every task has at least two seeds.
    high: float | None


def estimate_interval(
    statistic: Callable[..., np.ndarray], tasks: Sequence[np.ndarray]
) -> BootstrapEstimate:
    """Resamples seeds within each task, with a fixed generator so that reports are reproducible."""
    value = float(statistic(*tasks))
    if min(map(len, tasks)) < 2:
        return BootstrapEstimate(value, None, None)
    result = stats.bootstrap(
        tasks,
        lambda *samples, axis: statistic(*samples),  # SciPy puts the seeds on the last axis.
        n_resamples=RESAMPLE_COUNT,
        method="percentile",
        rng=0,
    )
    return BootstrapEstimate(value, *map(float, result.confidence_interval))
