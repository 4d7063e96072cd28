"""dm_control's planar walker, with URLB's tasks."""

from typing import Any

import jax.numpy as jnp

from exjax.envs.physics.base import Episode, Physical
from exjax.envs.physics.dmc import (
    compute_gaussian_tolerance,
    ramp,
    suite_spec,
    with_angular_momentum,
)
from exjax.envs.physics.starts import randomize_hinges
from exjax.envs.physics.view import View
from exjax.types import Array

TORSO = 1


class Walker(Physical):
    substeps = 10
    camera = "side"
    randomize = staticmethod(randomize_hinges)

    def __init__(self, task: str, mass_scales_speed: bool = False, **options: Any) -> None:
        """`mass_scales_speed` reproduces the published sensor, which read mass factor × speed."""
        self.task, self.mass_scales_speed = task, mass_scales_speed
        super().__init__(with_angular_momentum(suite_spec("walker")).compile(), **options)

    def observe(self, view: View) -> Array:
        orientations = view.xmat[TORSO:, 0, ::2].ravel()
        return jnp.hstack([orientations, view.xpos[TORSO, 2], view.qvel])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        height, upright = view.xpos[TORSO, 2], view.xmat[TORSO, 2, 2]
        standing = (3 * compute_gaussian_tolerance((1.2 - height) / 0.6) + (1 + upright) / 2) / 4
        if self.task == "stand":
            return standing
        speed = self.sensor(view, "torso_subtreelinvel")[0]
        if self.mass_scales_speed:
            speed *= jnp.asarray(self.masses)[episode.body]
        spin = self.sensor(view, "angular_momentum")[1]
        moving = ramp({"walk": speed, "run": speed / 8, "flip": spin / 5}[self.task])
        return standing * (5 * moving + 1) / 6


make = Walker
