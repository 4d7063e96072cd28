"""The steps at which a run logs and evaluates."""

from typing import NamedTuple


class LogSchedule(NamedTuple):
    """All fields are in environment steps. An interval of 0 means the last step only."""

    steps: int
    steps_per_iteration: int
    log_every: int
    eval_every: int

    def get_next_row(self, step: int) -> tuple[int, bool]:
        """Returns the step of the first log row after `step`, and whether that row evaluates."""
        next_evaluation = self._get_next_multiple(step, self.eval_every)
        next_row = min(self._get_next_multiple(step, self.log_every), next_evaluation)
        return next_row, next_row == next_evaluation

    def list_rows(self) -> list[tuple[int, bool]]:
        rows = [self.get_next_row(0)]
        while rows[-1][0] < self.steps:
            rows.append(self.get_next_row(rows[-1][0]))
        return rows

    def _get_next_multiple(self, step: int, interval: int) -> int:
        """Returns the loop's first step at or after the next multiple of `interval`."""
        if not interval:
            return self.steps
        multiple, stride = (step // interval + 1) * interval, self.steps_per_iteration
        return min(-(-multiple // stride) * stride, self.steps)
