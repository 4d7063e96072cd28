"""Converts an environment's returns to scores."""

import dataclasses

from exjax.types import Array, Metrics


@dataclasses.dataclass(frozen=True)
class ReturnScoring:
    """By default, the only score is the mean return."""

    #: The returns that D4RL's normalized score maps to 0 and 100.
    reference_returns: tuple[float, float] | None = None
    #: Whether to report `normalized_score_first_hit`, which counts every step from the first
    #: reward on as rewarded.
    uses_first_hit_score: bool = False

    def normalize_returns(self, returns: Array) -> Array:
        """Returns 100 (returns - low) / (high - low), or `returns` if there are no references."""
        if self.reference_returns is None:
            return returns
        low, high = self.reference_returns
        return 100 * (returns - low) / (high - low)

    def compute_metrics(self, returns: Array) -> Metrics:
        """Returns `return` and, with references, `normalized_score`, for [episode] `returns`."""
        mean_return = returns.mean()
        if self.reference_returns is None:
            return {"return": mean_return}
        return {"return": mean_return, "normalized_score": self.normalize_returns(mean_return)}
