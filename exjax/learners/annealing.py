"""A linear decay of a learner's step size and noise."""

import jax.numpy as jnp

from exjax.settings import Count, Rate, Settings
from exjax.types import Array


class Annealing(Settings):
    """It counts updates and does not depend on `steps`, so an extended run equals a longer one."""

    updates: Count | None = None  # The number of updates that the decay takes. None: no decay.
    final_factor: Rate = 0.2  # The factor from then on.

    def compute_factor(self, update_count: Array) -> Array | float:
        """Returns a factor that falls linearly from 1 to `final_factor`."""
        if self.updates is None:
            return 1.0
        return 1 + (self.final_factor - 1) * jnp.minimum(update_count / self.updates, 1)
