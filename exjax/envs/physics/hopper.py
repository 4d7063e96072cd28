"""dm_control's hopper, with URLB's tasks."""

from typing import Any

import jax.numpy as jnp

from exjax.envs.physics.base import Episode, Physical
from exjax.envs.physics.dmc import ramp, suite_spec, with_angular_momentum
from exjax.envs.physics.starts import randomize_hinges
from exjax.envs.physics.view import View
from exjax.types import Array


class Hopper(Physical):
    substeps = 4
    angles = (1,)  # The torso's pitch.
    camera = "cam0"
    randomize = staticmethod(randomize_hinges)

    def __init__(self, task: str, **options: Any) -> None:
        self.task, self.direction = task.split("_")[0], -1 if task.endswith("backward") else 1
        super().__init__(with_angular_momentum(suite_spec("hopper")).compile(), **options)

    def observe(self, view: View) -> Array:
        touch = self.sensor(view, "touch_toe", "touch_heel")
        return jnp.hstack([view.qpos[1:], view.qvel, jnp.log1p(touch)])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        torso, foot = (view.xipos[self.model.body(name).id, 2] for name in ("torso", "foot"))
        standing = (torso - foot >= 0.6) & (torso - foot <= 2)
        speed = self.sensor(view, "torso_subtreelinvel")[0]
        spin = self.sensor(view, "angular_momentum")[1]
        return standing * ramp(self.direction * {"hop": speed / 2, "flip": spin / 5}[self.task])


make = Hopper
