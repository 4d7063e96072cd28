"""Detects resets in a flat table of steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from exjax.data.hdf5_columns import get_width, iterate_chunks, read_floats

#: A jump exceeds this multiple of the 90th percentile of changes, in two entries at once. A single
#: entry may be a velocity at a collision.
JUMP_FACTOR = 8
SAMPLE_VALUE_COUNT = 2**19
MIN_PERIOD = 10  # The shortest episode length that `find_periodic_resets` considers.
#: Bound on the geometric mean, over periodic resets, of the fraction of rows that change more.
MAX_RESET_TAIL = 0.1
MIN_Z_SCORE = 6.0  # Of Fisher's statistic. It excludes coincidences among all candidate periods.


def find_mismatches(obs: Any, next_obs: Any) -> np.ndarray:
    """Returns [row]: whether `next_obs[row]` differs from `obs[row + 1]` beyond rounding."""
    is_mismatch = np.zeros(len(obs), bool)
    for chunk in iterate_chunks(len(obs) - 1, 4 * get_width(obs)):
        successors = read_floats(next_obs, "next_observations", chunk)
        next_rows = read_floats(obs, "observations", slice(chunk.start + 1, chunk.stop + 1))
        tolerance = 1e-4 * np.ptp(next_rows, axis=0) + 2 * np.spacing(np.abs(next_rows))
        is_mismatch[chunk] = np.any(np.abs(successors - next_rows) > tolerance, axis=1)
    return is_mismatch


def find_jumps(obs: Any, columns: slice = slice(None)) -> np.ndarray:
    """Returns [row]: whether `obs[row, columns]` jumps between this row and the next."""
    is_jump = np.zeros(len(obs), bool)
    for chunk, changes in _iterate_relative_changes(obs, columns):
        min_entry_count = np.clip(changes.shape[1], 1, 2)
        is_jump[chunk] = np.sum(changes > JUMP_FACTOR, axis=1) >= min_entry_count
    return is_jump


def find_periodic_resets(obs: Any, columns: slice = slice(None)) -> np.ndarray:
    """Returns [row]: the last rows of equally long episodes, or no rows if there is no period.

    A reset may change the state no more than a fast step does. It is detected by its regularity:
    the period is the divisor of the row count at whose multiples the changes are largest.
    """
    row_count = len(obs)
    norms, is_end = np.zeros(row_count - 1, np.float32), np.zeros(row_count, bool)
    for chunk, changes in _iterate_relative_changes(obs, columns):
        norms[chunk] = np.linalg.norm(changes, axis=1)
    sorted_norms, z_scores = np.sort(norms), {}
    candidates = np.arange(MIN_PERIOD, row_count // 2 + 1, dtype=np.int32)
    for period in candidates[row_count % candidates == 0]:
        tails = 1 - np.searchsorted(sorted_norms, norms[period - 1 :: period]) / len(norms)
        if (surprisal := -np.log(tails).mean()) > -np.log(MAX_RESET_TAIL):
            z_scores[period] = (surprisal - 1) * np.sqrt(len(tails))
    if max(z_scores.values(), default=0) > MIN_Z_SCORE:
        period = max(z_scores, key=z_scores.__getitem__)
        is_end[period - 1 :: period] = True
    return is_end


def with_time_limit(ends: np.ndarray, limit: int) -> np.ndarray:
    """Returns a copy of `ends` that is also true wherever an episode reaches `limit` steps."""
    stops, limited = np.flatnonzero(ends), ends.copy()
    for start, stop in zip([0, *(stops + 1)], [*stops, len(ends)], strict=True):
        limited[start + limit - 1 : stop : limit] = True
    return limited


def _iterate_relative_changes(obs: Any, columns: slice) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields chunks of rows, with each |change| to the next row divided by its 90th percentile.

    Entries that are unchanged at most steps are omitted: a contact force jumps without a reset.
    """

    def compute_changes(rows: slice) -> np.ndarray:
        states = read_floats(obs, "observations", slice(rows.start, rows.stop + 1))
        return np.abs(np.diff(states[:, columns], axis=0))

    if not (chunks := list(iterate_chunks(len(obs) - 1, 4 * get_width(obs)))):
        return
    rows_per_chunk = max(SAMPLE_VALUE_COUNT // (get_width(obs) * len(chunks)), 1)
    sample = np.concatenate(
        [compute_changes(slice(c.start, min(c.start + rows_per_chunk, c.stop))) for c in chunks]
    )
    median, percentile = np.quantile(sample, [0.5, 0.9], axis=0).astype(np.float32)
    for chunk in chunks:
        yield chunk, compute_changes(chunk)[:, median > 0] / percentile[median > 0]
