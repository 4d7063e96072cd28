"""The interface for rendering a recorded episode."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np


class Renderer(Protocol):
    """The type of `Env.frames`: a callable object, or a method of the environment."""

    def __call__(self, steps: dict[str, np.ndarray], stride: int, /) -> Iterator[np.ndarray] | None:
        """Yields a [height, width, RGB] image for every `stride`-th row of `steps`.

        `steps` is one episode in D4RL's columns, with `Env.infos` under `infos/`. A result of None
        selects the default video, which plots the positions from above.
        """
