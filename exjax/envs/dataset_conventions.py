"""The conventions of an environment's external datasets."""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetConventions:
    """By default, episode flags mark resets and actions are in [-1, 1]."""

    #: The recorded actions' (low, high), as scalars or [action_size] arrays. None if unknown.
    action_range: tuple[ArrayLike, ArrayLike] | None = (-1.0, 1.0)
    #: Whether `spec.episode_length` is the time limit of the recorded episodes.
    has_time_limit: bool = True
    #: The flag columns, of `terminals` and `timeouts`, that may be set without a reset.
    non_reset_flag_names: tuple[str, ...] = ()
    #: Whether a TD return ends at each `terminals` flag, even if the recording continues, as in
    #: D4RL's `qlearning_dataset`.
    terminals_end_returns: bool = False
    #: The observation entries that change at most steps, so that a jump in them indicates a reset.
    reset_detection_slice: slice = slice(None)
    #: Raises `InputError` if some [row, obs_size] observations are from another environment.
    validate_observations: Callable[[np.ndarray], None] | None = None

    def get_action_bounds(self, action_size: int) -> np.ndarray | None:
        """Returns `action_range` as [(low, high), action_size]."""
        if self.action_range is None:
            return None
        return np.stack([np.broadcast_to(bound, action_size) for bound in self.action_range])
