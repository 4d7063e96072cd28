"""Reads flat tables of steps in D4RL's layout."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from exjax.data import episode_boundaries
from exjax.data.episode_arrays import EpisodeArrays, concatenate_chunks
from exjax.data.hdf5_columns import get_column, get_width, iterate_chunks, read_floats, read_numbers
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.errors import InputError

#: `episode_terminals` is d3rlpy's flag for the end of any episode.
TIMEOUT_KEYS = ("timeouts", "episode_terminals")


def read_dataset(
    table: Any,
    label: str,
    time_limit: int | None,
    conventions: DatasetConventions,
) -> EpisodeArrays:
    """Splits `table`, an open HDF5 file or a dictionary, into episodes. `label` is for warnings.

    Without `next_observations`, an episode's last row supplies only its final observation, unless
    it is terminal and so needs no successor. Without `rewards`, each reward is 0.
    """
    obs = get_column(table, "observations")
    row_count, obs_size = len(obs), get_width(obs)
    action = get_column(table, "actions", row_count)
    if "discrete_action" in table and np.any(table["discrete_action"][()]):
        raise InputError("'discrete_action' is true, and exjax needs continuous actions")
    has_rewards = "rewards" in table
    reward = get_column(table, "rewards", row_count) if has_rewards else np.zeros(row_count, bool)
    next_obs = (
        get_column(table, "next_observations", row_count) if "next_observations" in table else None
    )
    if next_obs is not None and get_width(next_obs) != obs_size:
        raise InputError(f"'next_observations' has shape {next_obs.shape}, expected {obs.shape}")
    if not row_count:
        raise InputError("the dataset has no steps")
    flag_names = ["terminals", *(key for key in TIMEOUT_KEYS if key in table)]
    flags = {name: _read_flags(table, name, row_count) for name in flag_names}
    terminal = flags["terminals"]
    ends = _find_episode_ends(obs, next_obs, flags, label, time_limit, conventions)
    ends[-1] = True

    end_rows = np.flatnonzero(ends)
    is_step = ~ends | terminal if next_obs is None else np.ones(row_count, bool)
    length = np.diff(end_rows, prepend=-1) - ~is_step[end_rows]
    if not length.any():
        raise InputError("the dataset has no step with a next observation")

    def read_masked_rows(
        read: Callable[..., np.ndarray], source: Any, name: str, mask: Any, *shape: int
    ) -> Any:
        chunks = (
            read(source, name, chunk)[mask[chunk]]
            for chunk in iterate_chunks(row_count, get_width(source))
        )
        return concatenate_chunks(chunks, int(mask.sum()), *shape)

    last_obs_source = (obs, "observations") if next_obs is None else (next_obs, "next_observations")
    return EpisodeArrays(
        obs=read_masked_rows(read_floats, obs, "observations", is_step, obs_size),
        action=read_masked_rows(read_floats, action, "actions", is_step, get_width(action)),
        reward=read_masked_rows(read_numbers, reward, "rewards", is_step),
        length=length[length > 0],
        has_rewards=has_rewards,
        has_integer_actions=action.dtype.kind != "f",
        terminal_steps=terminal[is_step] if conventions.terminals_end_returns else None,
        last_obs=read_masked_rows(read_floats, *last_obs_source, ends, obs_size)[length > 0],
        terminated=terminal[end_rows][length > 0],
        has_normalized_actions=getattr(table, "attrs", {"normalised_actions": True}).get(
            "normalised_actions", False
        ),
    )


def _find_episode_ends(
    obs: Any,
    next_obs: Any,
    flags: dict[str, np.ndarray],
    label: str,
    time_limit: int | None,
    conventions: DatasetConventions,
) -> np.ndarray:
    """Returns [row]: whether an episode ends there. Usable flags rule out inferred jumps."""

    def split_at_jumps(ends: np.ndarray, jumps: np.ndarray) -> np.ndarray:
        if len(unflagged := np.flatnonzero((jumps & ~ends)[:-1])):
            warnings.warn(
                f"{label}: the state jumps with no flag at {len(unflagged):,} rows, first after "
                f"row {unflagged[0]:,}; episodes are split there",
                stacklevel=2,
            )
        return ends | jumps

    columns, non_reset_names = conventions.reset_detection_slice, conventions.non_reset_flag_names
    flagged = np.logical_or.reduce(list(flags.values()))
    ends = np.zeros(len(obs), bool)
    for name in flags.keys() - non_reset_names:
        ends |= flags[name]

    if next_obs is not None:
        mismatches = episode_boundaries.find_mismatches(obs, next_obs)
        return split_at_jumps(ends | (flagged & mismatches), mismatches)
    if non_reset_names:
        jumps = episode_boundaries.find_jumps(obs, columns)
        return split_at_jumps(ends | (flagged & jumps), jumps)
    if len(flags) > 1 and flagged.any():
        return ends

    # The file does not record timeouts.
    if time_limit:
        ends = episode_boundaries.with_time_limit(ends, time_limit)
        if flagged.any():
            return ends
    jumps = episode_boundaries.find_jumps(obs, columns)
    if flagged.any():
        if not ends[-1] or (jumps & ~ends).any():
            warnings.warn(
                f"{label}: episodes end only at 'terminals'; if some timed out, add a 'timeouts' "
                "column, or set env to use its time limit",
                stacklevel=2,
            )
        return ends
    if (periodic_resets := episode_boundaries.find_periodic_resets(obs, columns)).any():
        # The recorded period takes precedence over a different `time_limit`.
        return split_at_jumps(ends & periodic_resets, periodic_resets)
    if not time_limit and not jumps.any():
        warnings.warn(
            f"{label}: no flag is set and no reset was detected, so the {len(obs):,} rows are one "
            "episode; add a 'timeouts' column, or set env to use its time limit",
            stacklevel=2,
        )
    return split_at_jumps(ends, jumps)


def _read_flags(table: Any, name: str, row_count: int) -> np.ndarray:
    source, flags = get_column(table, name, row_count), np.empty(row_count, bool)
    for chunk in iterate_chunks(row_count):
        flags[chunk] = read_numbers(source, name, chunk) != 0
    return flags
