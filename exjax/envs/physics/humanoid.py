"""dm_control's humanoid `run_pure_state`, with TLDR's action repeat and episode length."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.physics.base import ArenaBounds, Episode, Physical
from exjax.envs.physics.dmc import compute_gaussian_tolerance, ramp, suite_spec
from exjax.envs.physics.starts import has_contact, normalize_vector, randomize_hinges
from exjax.envs.physics.view import View
from exjax.envs.planar_goals import UniformGoals
from exjax.types import Array, Key

FALLING_STEPS = 50


class FallenGoals(UniformGoals):
    """A goal's pose follows `FALLING_STEPS` zero actions, since a start state is in mid-air."""

    def create_observation(self, position: Array, key: Key) -> Array:
        env, action = self.env, jnp.zeros(self.env.spec.action_size)
        _, outcomes = jax.lax.scan(
            lambda state, _: env.step(state, action), env.reset(key)[0], length=FALLING_STEPS
        )
        return outcomes.obs[-1].at[:2].set(position)


class Humanoid(Physical):
    substeps = 5
    repeat = 2
    episode_length = 200
    camera = "side"
    field = ArenaBounds(coverage=(128, 128), goals=(40, 40))
    goal_set_class = FallenGoals

    def __init__(self, task: str, **options: Any) -> None:
        super().__init__(suite_spec("humanoid").compile(), **options)

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        while True:
            randomize_hinges(model, data, rng)
            # As in dm_control, this covers only part of the rotation group.
            data.qpos[3:7] = normalize_vector(rng.uniform(size=4))
            if not has_contact(model, data):
                return

    def observe(self, view: View) -> Array:
        return jnp.hstack([view.qpos, view.qvel])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        height = view.xpos[self.model.body("head").id, 2]
        upright = view.xmat[self.model.body("torso").id, 2, 2]
        standing = compute_gaussian_tolerance((1.4 - height) / 0.35) * ramp((1 + upright) / 1.9)
        control_factor = 1 - jnp.mean(action**2) / 5
        speed = jnp.linalg.norm(self.sensor(view, "torso_subtreelinvel")[:2])
        return standing * control_factor * (5 * ramp(speed / 10) + 1) / 6


make = Humanoid
